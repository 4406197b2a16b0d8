//! Finds where a JSON string, object or array ends, 64 bytes at a time and across any chunking.
//!
//! A result of any size passes through here, so this looks at quotes and brackets alone.

use wide::u8x16;

use crate::bits::{self, BLOCK, Block, is};

/// A value whose end has not been seen yet.
#[derive(Clone, Copy, Debug)]
pub struct Skip {
    in_string: bool,
    escaped: bool,
    /// Zero for a string.
    depth: usize,
}

impl Skip {
    /// Starts after a value's first byte, if that opens a string, an object or an array.
    pub fn after(first: u8) -> Option<Self> {
        match first {
            b'"' => Some(Self { in_string: true, escaped: false, depth: 0 }),
            b'{' | b'[' => Some(Self { in_string: false, escaped: false, depth: 1 }),
            _ => None,
        }
    }

    /// Reads the value's next bytes. If it ends among them, returns how many of them are its own.
    #[inline]
    pub fn end(&mut self, bytes: &[u8]) -> Option<usize> {
        if self.depth == 0 && !self.escaped {
            let stop = bits::position(bytes, |lane| is(b'"')(lane) | is(b'\\')(lane))?;
            if bytes[stop] == b'"' {
                return Some(stop + 1);
            }
        }
        self.end_by_blocks(bytes)
    }

    fn end_by_blocks(&mut self, bytes: &[u8]) -> Option<usize> {
        // A copy stays in registers.
        let mut skip = *self;
        let (blocks, rest) = bytes.as_chunks::<BLOCK>();
        for (index, block) in blocks.iter().enumerate() {
            if let Some(last) = skip.last_in(&Block::new(block)) {
                return Some(index * BLOCK + last + 1);
            }
        }
        *self = skip;
        let last = if rest.is_empty() { None } else { self.last_in(&Block::new(rest)) };
        Some(bytes.len() - rest.len() + last? + 1)
    }

    #[inline(always)]
    fn last_in(&mut self, block: &Block) -> Option<usize> {
        let quotes = block.find(is(b'"')) & !block.escaped(&mut self.escaped);
        if self.depth == 0 || quotes == 0 && self.in_string {
            return bits::places(quotes).next();
        }
        let toggled = [1, 2, 4, 8, 16, 32].iter().fold(quotes, |bits, shift| bits ^ (bits << shift));
        let outside = if self.in_string { toggled } else { !toggled };
        self.in_string = outside >> 63 == 0;
        // Square and curly brackets differ in one bit.
        let brackets = |curly| block.find(|lane| is(curly)(lane | u8x16::splat(0x20))) & outside;
        let (opens, closes) = (brackets(b'{'), brackets(b'}'));
        // Most blocks can't close the value, and counting spares a branch for each bracket.
        if let Some(left @ 1..) = self.depth.checked_sub(closes.count_ones() as usize) {
            self.depth = left + opens.count_ones() as usize;
            return None;
        }
        bits::places(opens | closes).find(|place| {
            self.depth = self.depth + 2 * (opens >> place & 1) as usize - 1;
            self.depth == 0
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::fake::{any_json, seeded};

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
