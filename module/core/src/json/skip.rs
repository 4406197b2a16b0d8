//! Finds where a JSON string, object or array ends, 64 bytes at a time and across any chunking.
//!
//! A result of any size passes through here, so this looks at quotes and brackets alone. The bit arithmetic
//! is that of Langdale and Lemire, "Parsing Gigabytes of JSON per Second", section 3.1.

use wide::u8x16;

const BLOCK: usize = 64;

/// One bit for each byte of a block.
struct Marks {
    /// The quotes that open or close a string.
    quotes: u64,
    /// The brackets outside strings.
    opens: u64,
    closes: u64,
}

/// What one block leaves open for the next.
#[derive(Clone, Copy, Debug, Default)]
struct Lexer {
    in_string: bool,
    escaped: bool,
}

impl Lexer {
    #[inline]
    fn marks(&mut self, bytes: &[u8]) -> Marks {
        let mut padded;
        let block = match bytes.first_chunk::<BLOCK>() {
            Some(block) => block,
            None => {
                padded = [0; BLOCK];
                padded[..bytes.len()].copy_from_slice(bytes);
                &padded
            }
        };
        let lanes: [u8x16; 4] = bytemuck::cast(*block);
        let find = |byte: u8, ignored_bit: u8| {
            lanes.iter().rev().fold(0, |mask, &lane| {
                let equal = (lane | u8x16::splat(ignored_bit)).cmp_eq(u8x16::splat(byte));
                mask << 16 | u64::from(equal.move_mask() as u16)
            })
        };

        // In a run of backslashes, every other one escapes. A subtraction's borrow runs along each run.
        const ODD: u64 = 0xAAAA_AAAA_AAAA_AAAA;
        let backslashes = find(b'\\', 0);
        let unescaped = backslashes & !u64::from(self.escaped);
        let runs = ((unescaped << 1) | ODD).wrapping_sub(unescaped) ^ ODD;
        let escaped = runs ^ (backslashes | u64::from(self.escaped));
        self.escaped = (runs & backslashes) >> (bytes.len() - 1) & 1 == 1;

        let quotes = find(b'"', 0) & !escaped;
        if quotes == 0 && self.in_string {
            return Marks { quotes, opens: 0, closes: 0 };
        }
        let toggled = [1, 2, 4, 8, 16, 32].iter().fold(quotes, |bits, shift| bits ^ (bits << shift));
        let outside = if self.in_string { toggled } else { !toggled };
        self.in_string = outside >> 63 == 0;
        // Square and curly brackets differ in one bit.
        Marks { quotes, opens: find(b'{', 0x20) & outside, closes: find(b'}', 0x20) & outside }
    }
}

/// A value whose end has not been seen yet.
#[derive(Clone, Copy, Debug)]
pub struct Skip {
    lexer: Lexer,
    /// Zero for a string.
    depth: usize,
}

impl Skip {
    /// Starts after a value's first byte, if that opens a string, an object or an array.
    pub fn after(first: u8) -> Option<Self> {
        match first {
            b'"' => Some(Self { lexer: Lexer { in_string: true, escaped: false }, depth: 0 }),
            b'{' | b'[' => Some(Self { lexer: Lexer::default(), depth: 1 }),
            _ => None,
        }
    }

    /// Reads the value's next bytes. If it ends among them, returns how many of them are its own.
    pub fn end(&mut self, bytes: &[u8]) -> Option<usize> {
        for (index, block) in bytes.chunks(BLOCK).enumerate() {
            let Marks { quotes, opens, closes } = self.lexer.marks(block);
            let just_after = |mark: u64| Some(index * BLOCK + mark.trailing_zeros() as usize + 1);
            if self.depth == 0 {
                if quotes != 0 {
                    return just_after(quotes);
                }
                continue;
            }
            for bracket in bits(opens | closes) {
                self.depth = self.depth + 2 * usize::from(opens & bracket != 0) - 1;
                if self.depth == 0 {
                    return just_after(bracket);
                }
            }
        }
        None
    }
}

/// Whether well-formed JSON has objects and arrays more than `limit` deep.
pub(crate) fn nests_deeper(json: &[u8], limit: usize) -> bool {
    if json.len() <= 2 * limit || memchr::memchr2_iter(b'{', b'[', json).nth(limit).is_none() {
        return false;
    }
    let (mut lexer, mut depth) = (Lexer::default(), 0usize);
    json.chunks(BLOCK).any(|block| {
        let Marks { opens, closes, .. } = lexer.marks(block);
        bits(opens | closes).any(|bracket| {
            depth = (depth + 2 * usize::from(opens & bracket != 0)).saturating_sub(1);
            depth > limit
        })
    })
}

/// Each set bit, from the lowest.
fn bits(mut mask: u64) -> impl Iterator<Item = u64> {
    std::iter::from_fn(move || {
        let lowest = mask & mask.wrapping_neg();
        mask ^= lowest;
        (lowest != 0).then_some(lowest)
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fake::{any_json, seeded};

    #[test]
    fn depth_counts_brackets_outside_strings() {
        let nested = |depth| format!("{}{}", "[".repeat(depth), "]".repeat(depth));
        assert!(!nests_deeper(nested(512).as_bytes(), 512));
        assert!(nests_deeper(nested(513).as_bytes(), 512));
        assert!(!nests_deeper(format!(r#"["\"{}"]"#, nested(600)).as_bytes(), 512));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_value_ends_where_serde_ended_it(value in any_json(), size in 1..200usize) {
            let json = value.to_string();
            prop_assume!(json.starts_with(['"', '{', '[']));
            let stream = format!(r#"{json},"next":{{}}}}"#).into_bytes();
            let mut skip = Skip::after(stream[0]).unwrap();
            let end = stream[1..].chunks(size).enumerate().find_map(|(index, chunk)| Some(index * size + skip.end(chunk)?));
            prop_assert_eq!(end, Some(json.len() - 1));
        }
    }
}
