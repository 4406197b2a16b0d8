//! Looks at many bytes at once, and answers with one bit for each.
//!
//! The arithmetic is that of Langdale and Lemire, "Parsing Gigabytes of JSON per Second", section 3.1.

use wide::u8x16;

pub(crate) const BLOCK: usize = 64;

/// A test of 16 bytes, which sets those that pass to all ones.
pub(crate) trait Test: Fn(u8x16) -> u8x16 {}

impl<T: Fn(u8x16) -> u8x16> Test for T {}

#[inline]
pub(crate) fn is(byte: u8) -> impl Test {
    move |lane: u8x16| lane.cmp_eq(u8x16::splat(byte))
}

#[inline]
pub(crate) fn is_control(lane: u8x16) -> u8x16 {
    lane.min(u8x16::splat(0x1f)).cmp_eq(lane)
}

#[inline]
pub(crate) fn is_white_space(lane: u8x16) -> u8x16 {
    is(b' ')(lane) | is(b'\t')(lane) | is(b'\n')(lane) | is(b'\x0c')(lane) | is(b'\r')(lane)
}

/// What a JSON string can't have as it is.
#[inline]
pub(crate) fn needs_escape(lane: u8x16) -> u8x16 {
    is(b'"')(lane) | is(b'\\')(lane) | is_control(lane)
}

/// The first byte that passes `test`. For what is near: there, a call of `memchr` costs more than its search.
#[inline(always)]
pub(crate) fn position(bytes: &[u8], test: impl Test) -> Option<usize> {
    let first = |lane: u8x16| places(test(lane).move_mask() as u64).next();
    let mut rest = bytes;
    while let Some((lane, after)) = rest.split_first_chunk::<16>() {
        if let Some(place) = first((*lane).into()) {
            return Some(bytes.len() - rest.len() + place);
        }
        rest = after;
    }
    Some(bytes.len() - rest.len() + first(padded(rest))?).filter(|at| *at < bytes.len())
}

/// The first CR or LF.
#[inline]
pub(crate) fn line_break(bytes: &[u8]) -> Option<usize> {
    const NEAR: usize = 256;
    let near = position(&bytes[..bytes.len().min(NEAR)], |lane| is(b'\r')(lane) | is(b'\n')(lane));
    near.or_else(|| Some(NEAR + memchr::memchr2(b'\r', b'\n', bytes.get(NEAR..)?)?))
}

/// Fewer than 16 bytes, followed by zeros. Two overlapping reads do for every length, where a copy would be a call.
#[inline(never)]
fn padded(bytes: &[u8]) -> u8x16 {
    #[inline]
    fn ends<const N: usize>(bytes: &[u8]) -> Option<u128> {
        let widen = |part: &[u8; N]| part.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
        let (first, last) = (widen(bytes.first_chunk()?), widen(bytes.last_chunk()?));
        Some(u128::from(first) | u128::from(last) << (8 * (bytes.len() - N)))
    }
    let word = ends::<8>(bytes).or_else(|| ends::<4>(bytes)).or_else(|| ends::<2>(bytes));
    word.or_else(|| ends::<1>(bytes)).unwrap_or(0).to_le_bytes().into()
}

/// Up to [`BLOCK`] bytes.
pub(crate) struct Block {
    lanes: [u8x16; 4],
    length: usize,
}

impl Block {
    /// The first bytes of `bytes`, which is not empty. Zeros stand for those that it lacks.
    #[inline(always)]
    pub(crate) fn new(bytes: &[u8]) -> Self {
        match bytes.first_chunk::<BLOCK>() {
            Some(block) => Self { lanes: bytemuck::cast(*block), length: BLOCK },
            None => Self { lanes: Self::padded(bytes), length: bytes.len() },
        }
    }

    fn padded(bytes: &[u8]) -> [u8x16; 4] {
        let (whole, rest) = bytes.as_chunks::<16>();
        let mut lanes = whole.iter().map(|lane| (*lane).into()).chain([padded(rest)]);
        std::array::from_fn(|_| lanes.next().unwrap_or_default())
    }

    #[inline]
    pub(crate) fn find(&self, test: impl Test) -> u64 {
        self.lanes.iter().rev().fold(0, |mask, &lane| mask << 16 | u64::from(test(lane).move_mask() as u16))
    }

    /// The bytes that a backslash escapes. `carry` says so of the first one, and then of the next block's.
    #[inline]
    pub(crate) fn escaped(&self, carry: &mut bool) -> u64 {
        // In a run of backslashes, every other one escapes. A subtraction's borrow runs along each run.
        const ODD: u64 = 0xAAAA_AAAA_AAAA_AAAA;
        let backslashes = self.find(is(b'\\'));
        let unescaped = backslashes & !u64::from(*carry);
        let runs = ((unescaped << 1) | ODD).wrapping_sub(unescaped) ^ ODD;
        let escaped = runs ^ (backslashes | u64::from(*carry));
        *carry = (runs & backslashes) >> (self.length - 1) & 1 == 1;
        escaped
    }
}

/// The place of each set bit, from the lowest.
#[inline]
pub(crate) fn places(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (mask != 0).then(|| mask.trailing_zeros() as usize);
        mask &= mask.wrapping_sub(1);
        place
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_is_found_at_every_place_of_every_length() {
        for length in 0..=BLOCK {
            let mut bytes = vec![b'a'; length];
            assert_eq!(position(&bytes, is_control), None);
            for place in (0..length).rev() {
                bytes[place] = b'x';
                assert_eq!(position(&bytes, is(b'x')), Some(place));
                assert!(places(Block::new(&bytes).find(is(b'x'))).eq(place..length));
            }
        }
    }
}
