//! For each backend session, the connection that last reached it.

use std::cell::Cell;

use crate::host::Reuse;
use crate::table::Key;

const PLACES: usize = 4096;

#[derive(Clone, Copy, Default)]
struct Hint {
    link: u64,
    connection: u64,
}

/// A lost hint costs a search for the session's replica. Each place has two, the newer first, since two sessions
/// that shared one would push each other out with every call.
pub(crate) struct ConnectionHints(Box<[Cell<[Hint; 2]>]>);

impl Default for ConnectionHints {
    fn default() -> Self {
        Self(vec![Cell::default(); PLACES].into())
    }
}

impl ConnectionHints {
    fn place(&self, link: Key) -> &Cell<[Hint; 2]> {
        &self.0[link.short() as usize % PLACES]
    }

    pub(super) fn get(&self, link: Key) -> Reuse<'static> {
        let hint = self.place(link).get().into_iter().find(|hint| hint.link == link.short());
        hint.map_or(Reuse::Any, |hint| Reuse::Prefer(hint.connection))
    }

    pub(super) fn set(&self, link: Key, connection: u64) {
        let hint = Hint { link: link.short(), connection };
        self.place(link).update(|[newer, older]| [hint, if newer.link == hint.link { older } else { newer }]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_place_keeps_the_two_sessions_that_used_it_last() {
        let [a, b, c] = [1, 2, 3].map(|number| bytemuck::cast([0, number * PLACES as u64]));
        let hints = ConnectionHints::default();

        for (link, connection) in [(a, 1), (b, 2), (b, 3), (a, 4), (c, 5), (c, 6)] {
            hints.set(link, connection);
        }

        assert!(matches!(
            [a, b, c].map(|link| hints.get(link)),
            [Reuse::Prefer(4), Reuse::Any, Reuse::Prefer(6)]
        ));
    }
}
