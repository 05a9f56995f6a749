//! Fetches the first morsel of a join's probe side while the join still builds its table.
//!
//! A join polls its probe side only after that, so on an object store each table of a query would
//! wait for its requests in turn. Rows are still filtered later, when the join's filter is known.

use std::ops::Range;
use std::sync::Arc;

use datafusion::common::runtime::SpawnedTask;

use super::morsels::{Morsel, OpenFragment};
use crate::format::decode::{FetchedBuffers, Rows};

/// Dropping it ends its requests.
pub(super) struct Prefetch {
    position: usize,
    rows: Range<u32>,
    task: SpawnedTask<Option<FetchedBuffers>>,
}

impl Prefetch {
    /// Fetches nothing if `rows` of `columns` take more than `max_bytes`.
    pub(super) fn start(
        fragment: Arc<OpenFragment>,
        rows: Range<u32>,
        columns: Vec<usize>,
        max_bytes: usize,
    ) -> Self {
        let (position, run) = (fragment.position, Rows::Run(rows.clone()));
        // An error is left for the morsel's own fetch to report, if it needs those bytes.
        let fetch = async move {
            let (reader, mut fetched) = (&fragment.reader, FetchedBuffers::default());
            if reader.width(&columns).await.ok()? * run.len() <= max_bytes {
                reader.fetch(&columns, &run, &mut fetched).await.ok()?;
            }
            Some(fetched)
        };
        Self {
            position,
            rows,
            task: SpawnedTask::spawn(fetch),
        }
    }

    /// Whether it has the rows of `morsel`. If the join's filter has left few, they are faster
    /// fetched alone.
    pub(super) fn serves(&self, morsel: &Morsel) -> bool {
        let span = morsel.rows.span();
        morsel.fragment.position == self.position
            && self.rows.start <= span.start
            && span.end <= self.rows.end
            && 2 * morsel.rows.len() >= self.rows.len()
    }

    pub(super) async fn buffers(self) -> FetchedBuffers {
        self.task.await.ok().flatten().unwrap_or_default()
    }
}
