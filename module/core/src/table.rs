//! An expiring hash table over a block of shared memory.
//!
//! A key chooses one page, and all else happens inside that page. Nothing points from one page to another,
//! so a worker that dies in the middle of a change spoils that page at most. Zeroed memory is an empty table.

use std::hash::Hasher;

use bytemuck::{Pod, Zeroable};
use serde::Serialize;
use serde::de::DeserializeOwned;
use siphasher::sip128::{Hasher128, SipHasher13};

use crate::host::{Millis, Node};

const PAGE_SIZE: usize = 16 * 1024;
const SLOTS: usize = 128;
const DATA_SIZE: usize = PAGE_SIZE - 8 - SLOTS * (1 + size_of::<Slot>());

/// Of a page, in records. Each 256 bytes count as one more.
const FAIR_SHARE: usize = 8;

/// The largest value. About half a page, so that one record never clears a page of all others.
pub(crate) const MAX_VALUE: usize = 6000;

/// A keyed 128-bit hash, which nobody outside the zone can make collide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Key(u64, u64);

impl Key {
    /// Starts the key of one kind of record.
    pub(crate) fn of(node: &impl Node, kind: &str) -> KeyBuilder {
        KeyBuilder(SipHasher13::new_with_key(&node.table_secret())).and(kind)
    }

    pub(crate) fn short(self) -> u64 {
        self.1
    }

    pub(crate) fn as_owner(self) -> Owner {
        let [a, b, c, ..] = self.1.to_ne_bytes();
        [a, b, c]
    }

    fn tag(self) -> u8 {
        (self.1 as u8).max(1)
    }
}

#[derive(Clone)]
pub(crate) struct KeyBuilder(SipHasher13);

impl KeyBuilder {
    pub(crate) fn and(mut self, part: impl AsRef<[u8]>) -> Self {
        let part = part.as_ref();
        self.0.write_u32(part.len() as u32);
        self.0.write(part);
        self
    }

    pub(crate) fn finish(&self) -> Key {
        let hash = self.0.finish128();
        Key(hash.h1, hash.h2)
    }
}

/// What a record is to a full page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    /// Can be fetched again, so it goes first.
    Cache,
    State,
    /// State that counts as a client session.
    Session,
    /// A lease, a count or a signal. It goes last, since an early expiry doesn't mean that it is idle.
    Mark,
}

/// A hash of a user, so that a full page can charge whoever fills it.
pub(crate) type Owner = [u8; 3];

/// The terms on which a record is kept.
#[derive(Clone, Copy)]
pub(crate) struct Terms {
    pub(crate) class: Class,
    pub(crate) owner: Owner,
    pub(crate) lifetime: Millis,
}

impl Terms {
    /// For a record that is no one user's, and that a full page drops first.
    pub(crate) fn shared(lifetime: Millis) -> Self {
        Self { class: Class::Cache, owner: Owner::default(), lifetime }
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Slot {
    key: Key,
    expires: Millis,
    offset: u16,
    length: u16,
    owner: Owner,
    class: u8,
}

impl Slot {
    fn span(&self) -> std::ops::Range<usize> {
        usize::from(self.offset)..usize::from(self.offset) + usize::from(self.length)
    }
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Page {
    /// Taken from the last one down, so that what a lookup reads lies close together.
    slots: [Slot; SLOTS],
    /// Set during a change. Whoever finds it set knows that the writer died.
    changing: u16,
    data_used: u16,
    evictions: u32,
    /// A byte of each slot's key, so that a lookup reads few cache lines. Zero marks a free slot.
    tags: [u8; SLOTS],
    data: [u8; DATA_SIZE],
}

impl Page {
    fn find(&self, key: Key) -> Option<usize> {
        memchr::memchr_iter(key.tag(), &self.tags).find(|&index| self.slots[index].key == key)
    }

    fn taken(&self) -> impl Iterator<Item = (usize, &Slot)> + Clone {
        self.slots.iter().enumerate().filter(|(index, _)| self.tags[*index] != 0)
    }

    /// A free slot, with `length` free bytes at the end of the data.
    fn make_room(&mut self, length: usize, now: Millis) -> usize {
        let free_slot = |page: &Self| memchr::memrchr(0, &page.tags);
        if let Some(index) = free_slot(self).filter(|_| usize::from(self.data_used) + length <= DATA_SIZE) {
            return index;
        }
        for (tag, slot) in self.tags.iter_mut().zip(&self.slots) {
            if slot.expires <= now {
                *tag = 0;
            }
        }
        loop {
            let live: usize = self.taken().map(|(_, slot)| usize::from(slot.length)).sum();
            if let Some(index) = free_slot(self).filter(|_| live + length <= DATA_SIZE) {
                self.compact();
                return index;
            }
            if let Some(victim) = self.victim() {
                self.tags[victim] = 0;
                self.evictions = self.evictions.wrapping_add(1);
            }
        }
    }

    /// What can be fetched again, or else the longest idle record of the user who holds most of this page.
    /// Fair shares count as equal, or a large record in use would go before a small idle one.
    fn victim(&self) -> Option<usize> {
        let mut shares = foldhash::HashMap::<Owner, usize>::default();
        for (_, slot) in self.taken() {
            *shares.entry(slot.owner).or_default() += 1 + usize::from(slot.length) / 256;
        }
        let rank = |slot: &Slot| {
            let share = shares[&slot.owner].max(FAIR_SHARE);
            let is = |class: Class| slot.class == class as u8;
            (is(Class::Cache), share, !is(Class::Mark), std::cmp::Reverse(slot.expires))
        };
        self.taken().max_by_key(|(_, slot)| rank(slot)).map(|(index, _)| index)
    }

    fn compact(&mut self) {
        let mut order: Vec<usize> = self.taken().map(|(index, _)| index).collect();
        order.sort_unstable_by_key(|&index| self.slots[index].offset);
        self.data_used = 0;
        for index in order {
            let slot = &mut self.slots[index];
            self.data.copy_within(slot.span(), self.data_used.into());
            slot.offset = self.data_used;
            self.data_used += slot.length;
        }
    }

    fn change(&mut self, change: impl FnOnce(&mut Self)) {
        // `black_box` keeps the compiler from merging the two stores, or moving the change past them.
        self.changing = 1;
        change(std::hint::black_box(&mut *self));
        std::hint::black_box(self).changing = 0;
    }
}

/// What a page holds.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Usage {
    pub(crate) bytes: usize,
    pub(crate) used_bytes: usize,
    pub(crate) sessions: usize,
    pub(crate) evictions: u64,
}

pub struct Table<'a> {
    pages: &'a mut [Page],
    now: Millis,
}

impl<'a> Table<'a> {
    /// The words of memory that one page takes. A table needs at least one page.
    pub const PAGE_WORDS: usize = PAGE_SIZE / 8;

    pub fn new(memory: &'a mut [u64], now: Millis) -> Self {
        let whole_pages = memory.len() - memory.len() % Self::PAGE_WORDS;
        Self { pages: bytemuck::cast_slice_mut(&mut memory[..whole_pages]), now }
    }

    fn page_at(&mut self, index: usize) -> &mut Page {
        let page = &mut self.pages[index];
        if page.changing != 0 {
            (page.tags, page.data_used, page.evictions, page.changing) = ([0; SLOTS], 0, 0, 0);
        }
        page
    }

    fn page(&mut self, key: Key) -> &mut Page {
        self.page_at(((u128::from(key.0) * self.pages.len() as u128) >> 64) as usize)
    }

    /// A live record's bytes. With `renew`, it lives that long from now.
    pub(crate) fn bytes(&mut self, key: Key, renew: Option<Millis>) -> Option<&mut [u8]> {
        let now = self.now;
        let page = self.page(key);
        let slot = &mut page.slots[page.find(key)?];
        if slot.expires <= now {
            return None;
        }
        if let Some(lifetime) = renew {
            slot.expires = now.saturating_add(lifetime);
        }
        page.data.get_mut(slot.span())
    }

    pub(crate) fn get<T: DeserializeOwned>(&mut self, key: Key, renew: Option<Millis>) -> Option<T> {
        postcard::from_bytes(self.bytes(key, renew)?).ok()
    }

    /// Returns false, and changes nothing, if the value is larger than [`MAX_VALUE`].
    pub(crate) fn put(&mut self, key: Key, value: &impl Serialize, terms: Terms) -> bool {
        postcard::to_stdvec(value).is_ok_and(|bytes| self.put_bytes(key, &bytes, terms))
    }

    pub(crate) fn put_bytes(&mut self, key: Key, value: &[u8], terms: Terms) -> bool {
        if value.len() > MAX_VALUE {
            return false;
        }
        let now = self.now;
        self.page(key).change(|page| {
            let (index, offset) = match page.find(key) {
                Some(index) if value.len() <= page.slots[index].length.into() => {
                    (index, page.slots[index].offset)
                }
                outgrown => {
                    if let Some(index) = outgrown {
                        page.tags[index] = 0;
                    }
                    let index = page.make_room(value.len(), now);
                    let offset = page.data_used;
                    page.data_used += value.len() as u16;
                    (index, offset)
                }
            };
            let (expires, length) = (now.saturating_add(terms.lifetime), value.len() as u16);
            page.slots[index] =
                Slot { key, expires, offset, length, owner: terms.owner, class: terms.class as u8 };
            page.data[page.slots[index].span()].copy_from_slice(value);
            page.tags[index] = key.tag();
        });
        true
    }

    /// Takes the key if no live record has it.
    pub(crate) fn claim(&mut self, key: Key, terms: Terms) -> bool {
        self.bytes(key, None).is_none() && self.put_bytes(key, &[], terms)
    }

    pub(crate) fn remove(&mut self, key: Key) {
        let page = self.page(key);
        if let Some(index) = page.find(key) {
            page.tags[index] = 0;
        }
    }

    /// Shows `visit` the live records of one page, so that a scan can let go of the lock between pages.
    pub(crate) fn scan_page(&mut self, index: usize, mut visit: impl FnMut(&[u8])) -> Option<Usage> {
        let now = self.now;
        let page = (index < self.pages.len()).then(|| self.page_at(index))?;
        let mut usage = Usage { bytes: PAGE_SIZE, evictions: page.evictions.into(), ..Usage::default() };
        for (_, slot) in page.taken().filter(|(_, slot)| slot.expires > now) {
            usage.used_bytes += 1 + size_of::<Slot>() + usize::from(slot.length);
            usage.sessions += usize::from(slot.class == Class::Session as u8);
            visit(&page.data[slot.span()]);
        }
        Some(usage)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use proptest::prelude::*;

    use super::*;
    use crate::fake::seeded;

    fn terms(class: Class, user: u8) -> Terms {
        Terms { class, owner: [user; 3], lifetime: 1000 }
    }

    #[test]
    fn a_record_expires_unless_it_is_renewed() {
        let mut memory = vec![0; Table::PAGE_WORDS];
        let mut table = Table::new(&mut memory, 0);
        table.put(Key(0, 1), &"idle", terms(Class::State, 0));
        table.put(Key(0, 2), &"used", terms(Class::State, 0));
        Table::new(&mut memory, 900).bytes(Key(0, 2), Some(1000));
        let mut table = Table::new(&mut memory, 1000);
        assert_eq!(table.get::<String>(Key(0, 1), None), None);
        assert_eq!(table.get::<String>(Key(0, 2), None).as_deref(), Some("used"));
    }

    #[test]
    fn a_full_page_drops_its_cache_and_then_charges_whoever_fills_it() {
        for size in [1, 100, 3000] {
            let mut memory = vec![0; Table::PAGE_WORDS];
            let mut table = Table::new(&mut memory, 0);
            table.put_bytes(Key(1, 0), &[0; 100], terms(Class::Cache, 1));
            for user in 1..=20 {
                table.put_bytes(Key(2, user), &[0; 100], terms(Class::Session, user as u8));
            }
            for session in 0..1000 {
                assert!(table.put_bytes(Key(3, session), &vec![0; size], terms(Class::Session, 99)));
            }
            assert!(table.bytes(Key(1, 0), None).is_none());
            assert!((1..=20).all(|user| table.bytes(Key(2, user), None).is_some()), "size {size}");
            assert!(table.bytes(Key(3, 999), None).is_some());
        }
    }

    #[test]
    fn among_modest_users_a_full_page_drops_the_longest_idle_record() {
        let mut memory = vec![0; Table::PAGE_WORDS];
        let in_use = [(Key(1, 1), 1000), (Key(1, 2), 100)];
        for (key, size) in in_use {
            Table::new(&mut memory, 0).put_bytes(key, &vec![0; size], terms(Class::Session, 0));
        }
        let lease = Key(1, 3);
        Table::new(&mut memory, 0).claim(lease, Terms { lifetime: 300, ..terms(Class::Mark, 0) });
        for user in 1..=255 {
            let mut table = Table::new(&mut memory, user.into());
            table.put_bytes(Key(2, user.into()), &[0; 100], terms(Class::Session, user));
            assert!(in_use.iter().all(|(key, _)| table.bytes(*key, Some(1000)).is_some()), "user {user}");
        }
        let mut table = Table::new(&mut memory, 255);
        assert!(table.bytes(Key(2, 1), None).is_none() && table.bytes(lease, None).is_some());
    }

    #[test]
    fn a_writer_that_dies_spoils_its_own_page_only() {
        let mut memory = vec![0; 2 * Table::PAGE_WORDS];
        let mut table = Table::new(&mut memory, 0);
        let (spoiled, other) = (Key(0, 1), Key(u64::MAX, 1));
        table.put(spoiled, &1, terms(Class::State, 0));
        table.put(other, &2, terms(Class::State, 0));
        (table.pages[0].changing, table.pages[0].data_used) = (1, u16::MAX);
        assert_eq!((table.get::<i32>(spoiled, None), table.get(other, None)), (None, Some(2)));
        assert!(table.claim(spoiled, terms(Class::State, 0)));
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn a_lookup_gives_the_last_value_or_nothing(
            steps in prop::collection::vec((0..300u64, prop::option::of(0..900usize), any::<u8>()), 0..600),
        ) {
            let mut memory = vec![0; Table::PAGE_WORDS];
            let mut table = Table::new(&mut memory, 0);
            let mut model = HashMap::new();
            for (key, length, fill) in steps {
                let key = Key(0, key);
                model.insert(key, length.map(|length| vec![fill; length]));
                match &model[&key] {
                    Some(value) => prop_assert!(table.put_bytes(key, value, terms(Class::State, fill))),
                    None => table.remove(key),
                }
                prop_assert_eq!(table.bytes(key, None).map(|found| found.to_vec()), model[&key].clone());
            }
            for (key, value) in model {
                prop_assert!(table.bytes(key, None).is_none_or(|found| Some(found.to_vec()) == value));
            }
        }
    }
}
