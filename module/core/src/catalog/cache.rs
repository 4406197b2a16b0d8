//! The views that a worker keeps, within a bound.

use std::rc::Rc;

use lru::LruCache;

use super::view::View;
use crate::host::Millis;
use crate::table::Key;

const MAX_SIZE: usize = 64 << 20;

struct Kept {
    view: Rc<View>,
    size: usize,
    expires: Millis,
}

pub(crate) struct ViewCache {
    views: LruCache<Key, Kept>,
    size: usize,
}

impl Default for ViewCache {
    fn default() -> Self {
        Self { views: LruCache::unbounded(), size: 0 }
    }
}

impl ViewCache {
    pub(crate) fn get(&mut self, key: Key, now: Millis) -> Option<Rc<View>> {
        self.views.get(&key).filter(|kept| kept.expires > now).map(|kept| kept.view.clone())
    }

    pub(crate) fn put(&mut self, key: Key, view: Rc<View>, now: Millis, lifetime: Millis) {
        let size = view.size();
        self.size += size;
        self.size -= self
            .views
            .put(key, Kept { view, size, expires: now + lifetime })
            .map_or(0, |replaced| replaced.size);
        while let Some((_, oldest)) = self.views.peek_lru()
            && (self.size > MAX_SIZE || oldest.expires <= now)
        {
            self.size -= oldest.size;
            self.views.pop_lru();
        }
    }
}
