//! Gives all scans of one query the same snapshot of a table.
//!
//! DataFusion does not tell a provider which query it is planning. `SessionContext::state` makes a
//! new alias generator for each query, so that address names it, but a `SessionState` that is kept
//! has one generator for all its queries. So a snapshot is shared only while a plan that uses it
//! exists and has not started to run. After that, the next scan gets the latest version.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use datafusion::catalog::Session;
use datafusion::common::Result;
use datafusion::common::alias::AliasGenerator;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::snapshot::Snapshot;

/// The queries that are being planned on one table.
#[derive(Debug, Default)]
pub(super) struct Queries(Mutex<Vec<Weak<Query>>>);

#[derive(Debug)]
struct Query {
    name: Weak<AliasGenerator>,
    snapshot: OnceCell<Snapshot>,
    is_running: AtomicBool,
}

/// Keeps a query's snapshot available to its other scans. A plan node holds it.
#[derive(Debug, Clone, Default)]
pub(crate) struct QueryGuard(Option<Arc<Query>>);

impl QueryGuard {
    /// Ends the sharing, because the query has started to run.
    pub(crate) fn release(&self) {
        if let Some(query) = &self.0 {
            query.is_running.store(true, Ordering::SeqCst);
        }
    }
}

impl Queries {
    /// The snapshot of the query that `session` plans. Its first scan takes it from `latest`.
    pub(super) async fn snapshot(
        &self,
        session: &dyn Session,
        latest: impl Future<Output = Result<Snapshot>>,
    ) -> Result<(Snapshot, QueryGuard)> {
        let query = {
            let mut queries = self.0.lock();
            queries.retain(|query| query.strong_count() > 0);
            find(&queries, session).unwrap_or_else(|| {
                let query = Arc::new(Query {
                    name: Arc::downgrade(&session.execution_props().alias_generator),
                    snapshot: OnceCell::new(),
                    is_running: AtomicBool::new(false),
                });
                queries.push(Arc::downgrade(&query));
                query
            })
        };
        let snapshot = query.snapshot.get_or_try_init(|| latest).await?.clone();
        Ok((snapshot, QueryGuard(Some(query))))
    }

    /// The snapshot that the query which `session` plans has taken, if any.
    pub(super) fn taken(&self, session: &dyn Session) -> Option<Snapshot> {
        find(&self.0.lock(), session)?.snapshot.get().cloned()
    }
}

fn find(queries: &[Weak<Query>], session: &dyn Session) -> Option<Arc<Query>> {
    let name = Arc::downgrade(&session.execution_props().alias_generator);
    let mut queries = queries.iter().filter_map(Weak::upgrade);
    queries.find(|query| query.name.ptr_eq(&name) && !query.is_running.load(Ordering::SeqCst))
}
