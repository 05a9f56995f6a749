//! `FileTables` in a program of one's own. What files load as is tested through the shell.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use arrow::array::AsArray;
use arrow::datatypes::Int64Type;
use datafusion::error::Result;
use datafusion::prelude::SessionContext;
use datafusion_lance::{FileObserver, FileTables, SessionContextExt};
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use parking_lot::Mutex;

#[derive(Debug, Default)]
struct Recorder {
    notes: Mutex<Vec<String>>,
    bytes: AtomicU64,
    is_cancelled: AtomicBool,
}

impl FileObserver for Recorder {
    fn note(&self, message: &str) {
        self.notes.lock().push(message.to_owned());
    }

    fn progress(&self, bytes: u64) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    fn is_cancelled(&self) -> bool {
        self.is_cancelled.load(Ordering::Relaxed)
    }
}

async fn sum(context: &SessionContext, source: &str) -> Result<i64> {
    let sql = format!("SELECT sum(id) FROM {source}");
    let batches = context.lance_sql(&sql).await?.collect().await?;
    Ok(batches[0].column(0).as_primitive::<Int64Type>().value(0))
}

#[tokio::test]
async fn an_observer_hears_of_the_work_and_cancels_it() {
    let (context, store) = (SessionContext::new(), Arc::new(InMemory::new()));
    let text = "id,v\n1,a\n9\n2,b\n";
    store.put(&"f.csv".into(), text.into()).await.unwrap();
    context.register_object_store(&"mem://bucket".parse().unwrap(), store);
    let source = "read_csv('mem://bucket/f.csv', ignore_errors => true)";
    assert!(sum(&context, source).await.is_err());

    let recorder = Arc::new(Recorder::default());
    let tables = FileTables::new().with_observer(Arc::clone(&recorder) as _);
    tables.install(&context);
    assert_eq!(sum(&context, source).await.unwrap(), 3);
    let notes = recorder.notes.lock().clone();
    let note = "mem://bucket/f.csv: ignore_errors left out 1 line; the first is line 3";
    assert!(notes.len() == 1 && notes[0].starts_with(note), "{notes:?}");
    assert!(recorder.bytes.load(Ordering::Relaxed) >= text.len() as u64);

    recorder.is_cancelled.store(true, Ordering::Relaxed);
    let error = sum(&context, source).await.unwrap_err();
    assert!(error.to_string().contains("cancelled"), "{error}");
}

#[cfg(feature = "s3")]
mod s3 {
    use super::*;
    use crate::s3_server::S3Server;

    async fn run(context: &SessionContext, sql: &str) -> Result<()> {
        context.lance_sql(sql).await?.collect().await.map(drop)
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn storage_options_open_an_s3_bucket() {
        let (server, context) = (S3Server::start().await, SessionContext::new());
        let tables = FileTables::new().with_storage_options(server.options());
        assert!(!format!("{tables:?}").contains("secret"));
        tables.install(&context);

        // Over 10 MiB, which is uploaded in parts.
        let rows = "(SELECT value AS id, repeat('x', 1000) AS v FROM range(12000))";
        for name in ["f.arrow", "f.parquet", "f.tsv"] {
            let uri = server.uri(name);
            let copy = format!("COPY {rows} TO '{uri}'");
            run(&context, &copy).await.unwrap();
            let source = format!("'{uri}'");
            assert_eq!(sum(&context, &source).await.unwrap(), 71_994_000, "{name}");
        }

        let uri = server.uri("plain");
        let options: Vec<_> = (server.options().into_iter())
            .map(|(key, value)| format!("'storage.{key}' '{value}'"))
            .collect();
        let options = options.join(", ");
        let copy = format!("COPY (SELECT 7 AS id) TO '{uri}' STORED AS LANCE OPTIONS ({options})");
        run(&context, &copy).await.unwrap();
        assert_eq!(sum(&context, &format!("'{uri}'")).await.unwrap(), 7);
    }
}
