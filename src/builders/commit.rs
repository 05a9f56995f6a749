//! Phase two from Rust: publishes or abandons transactions, wherever they were staged.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use datafusion::common::{Result, exec_err, plan_err};
use datafusion::execution::TaskContext;
use lance::Dataset;
use lance::dataset::{WriteDestination, WriteParams};
use lance::session::Session;
use lance_io::object_store::ObjectStoreParams;
use lance_table::io::commit::CommitHandler;

use super::destination::Destination;
use super::insert::open_destination;
use super::transaction::Transaction;
use crate::options::TableOptions;
use crate::transaction::{
    Insertion, Part, Target, WriteTransaction, check_same_table, locate, remove_files,
};

/// Commits what [`InsertBuilder::execute_uncommitted`](crate::InsertBuilder::execute_uncommitted)
/// staged.
///
/// A transaction carries its mode and the plain values of its `WriteParams`. Only what cannot be
/// serialised is given here: how to reach the store, and how to commit to it.
#[derive(Clone)]
pub struct CommitBuilder<'a> {
    destination: WriteDestination<'a>,
    params: WriteParams,
    options: HashMap<String, String>,
    context: Option<Arc<TaskContext>>,
}

impl fmt::Debug for CommitBuilder<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        // Every field may hold credentials.
        f.debug_struct("CommitBuilder").finish_non_exhaustive()
    }
}

impl<'a> CommitBuilder<'a> {
    /// Starts a commit to `destination`.
    pub fn new(destination: impl Into<Destination<'a>>) -> Self {
        Self {
            destination: destination.into().0,
            params: WriteParams::default(),
            options: HashMap::new(),
            context: None,
        }
    }

    /// Sets the storage options and other parameters of the object store.
    pub fn with_store_params(mut self, params: ObjectStoreParams) -> Self {
        self.params.store_params = Some(params);
        self
    }

    /// Sets a storage option as SQL spells it, such as `aws_region`.
    pub fn with_option(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.options.insert(key.into(), value.into());
        self
    }

    /// Commits through `handler`, such as a lock for a store without conditional puts.
    pub fn with_commit_handler(mut self, handler: Arc<dyn CommitHandler>) -> Self {
        self.params.commit_handler = Some(handler);
        self
    }

    /// Uses the caches and stores of a Lance session.
    pub fn with_session(mut self, session: Arc<Session>) -> Self {
        self.params.session = Some(session);
        self
    }

    /// Uses the object stores that are registered with a DataFusion session.
    pub fn with_context(mut self, context: Arc<TaskContext>) -> Self {
        self.context = Some(context);
        self
    }

    /// Publishes `transaction` as one new version, unless that has been done before.
    ///
    /// After an error its files are still staged: commit it again, or [`abort`](Self::abort) it.
    pub async fn execute(self, transaction: Transaction) -> Result<Dataset> {
        self.execute_batch(vec![transaction]).await
    }

    /// Publishes `transactions` together, as one new version with their rows in this order. They
    /// must have one mode and one schema.
    pub async fn execute_batch(self, transactions: Vec<Transaction>) -> Result<Dataset> {
        Box::pin(async {
            let (target, parts) = self.open(&transactions).await?;
            let insertion = Insertion::new(&target, parts);
            let (dataset, _) = WriteTransaction::resume(&target)
                .commit(Ok(insertion))
                .await?;
            Ok(Arc::unwrap_or_clone(dataset))
        })
        .await
    }

    /// Removes the files of `transaction`. It is an error, and nothing is removed, if the
    /// transaction has been committed or may have been. No commit of it may be under way.
    pub async fn abort(self, transaction: Transaction) -> Result<()> {
        Box::pin(async {
            let (target, parts) = self.open(std::slice::from_ref(&transaction)).await?;
            if let Some(latest) = &target.dataset
                && Insertion::new(&target, parts)
                    .remove_committed(latest)
                    .await?
                    > 0
            {
                return exec_err!(
                    "transaction {} is committed and cannot be aborted",
                    transaction.id()
                );
            }
            let files = locate(&target, transaction.fragments()).await?;
            remove_files(
                &target,
                files.into_iter().map(|(file, _)| file).collect(),
                true,
            )
            .await
        })
        .await
    }

    async fn open(&self, transactions: &[Transaction]) -> Result<(Arc<Target>, Vec<Part>)> {
        let (spec, parts) = Transaction::combine(transactions)?;
        let context = self.context.clone().unwrap_or_default();
        let options = TableOptions::parse(&self.options)?;
        if let Some(key) = options.write.keys().next() {
            return plan_err!(
                "option '{key}' is given when rows are staged, not when they are committed"
            );
        }
        let params = options.with_storage(&self.params);
        let (location, latest) = open_destination(&self.destination, &params, &context).await?;
        let mut read: Vec<_> = transactions
            .iter()
            .filter_map(|staged| staged.spec().read_version)
            .collect();
        read.sort_unstable();
        read.dedup();
        for version in read {
            check_same_table(&location.uri, version, latest.as_ref()).await?;
        }
        Ok((Target::new(spec, location, latest, params)?, parts))
    }
}
