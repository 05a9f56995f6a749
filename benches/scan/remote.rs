//! TPC-H on a loopback S3 server, behind a proxy that delays and counts each request.

use std::collections::HashMap;
use std::ops::Range;
use std::path::Path as LocalPath;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use datafusion::prelude::SessionContext;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use lance_object_store::aws::{AmazonS3, AmazonS3Builder};
use lance_object_store::{self as newer, ObjectStore as _, ObjectStoreExt as _};
use object_store::path::Path;
use object_store::{
    CopyOptions, GetOptions, GetRange, GetResult, GetResultPayload, ListResult, MultipartUpload,
    ObjectMeta, ObjectStore, PutMultipartOptions, PutOptions, PutPayload, PutResult, Result,
};
use serde_json::{Value, json};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

use crate::Args;
use crate::compare::{Query, compare};
use crate::s3_server::{BUCKET, S3Server, storage_options};
use crate::worker::Setup;

const DELAY: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Traffic {
    requests: AtomicU64,
    bytes: AtomicU64,
}

pub(crate) async fn compare_on_s3(args: &Args, mut setups: Vec<Setup>, queries: &[Query]) -> Value {
    let server = S3Server::start().await;
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let endpoint = format!("http://{}", listener.local_addr().unwrap());
    let (traffic, mut proxy) = (Arc::new(Traffic::default()), JoinSet::new());
    proxy.spawn(accept(
        listener,
        server.endpoint().replace("http://", ""),
        Arc::clone(&traffic),
    ));

    let (store, mut uploaded) = (client(server.endpoint()), HashMap::new());
    for setup in &mut setups {
        for (_, location) in &mut setup.tables {
            let name = LocalPath::new(location)
                .file_name()
                .unwrap()
                .to_str()
                .unwrap()
                .to_owned();
            if uploaded.insert(name.clone(), ()).is_none() {
                upload(&store, LocalPath::new(location), &name).await;
            }
            *location = format!("s3://{BUCKET}/{name}");
        }
        setup.s3_endpoint = Some(endpoint.clone());
    }
    let mut totals = std::collections::BTreeMap::<_, (u64, u64)>::new();
    let times = compare(args, setups, queries, |engine| {
        let (requests, bytes) = (
            traffic.requests.swap(0, Relaxed),
            traffic.bytes.swap(0, Relaxed),
        );
        if let Some(engine) = engine {
            let total = totals.entry(format!("{engine:?}")).or_default();
            *total = (total.0 + requests, total.1 + bytes);
        }
    });
    println!("\nFor one run of all queries:");
    for (engine, (requests, bytes)) in &mut totals {
        (*requests, *bytes) = (*requests / args.runs as u64, *bytes / args.runs as u64);
        println!("{engine}: {requests} requests, {} MB", *bytes / 1_000_000);
    }
    json!({"times": times, "traffic": totals})
}

fn client(endpoint: &str) -> AmazonS3 {
    let options = storage_options(endpoint).into_iter();
    let builder = options.fold(AmazonS3Builder::new(), |builder, (key, value)| {
        builder.with_config(key.parse().unwrap(), value)
    });
    builder.with_bucket_name(BUCKET).build().unwrap()
}

async fn upload(store: &AmazonS3, from: &LocalPath, to: &str) {
    let mut open = vec![(from.to_owned(), to.to_owned())];
    while let Some((path, key)) = open.pop() {
        if path.is_file() {
            store
                .put(&key.into(), std::fs::read(path).unwrap().into())
                .await
                .unwrap();
            continue;
        }
        let entries = std::fs::read_dir(path).unwrap().map(Result::unwrap);
        open.extend(entries.map(|entry| {
            (
                entry.path(),
                format!("{key}/{}", entry.file_name().display()),
            )
        }));
    }
}

async fn accept(listener: TcpListener, server: String, traffic: Arc<Traffic>) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        connections.spawn(relay(client, server.clone(), Arc::clone(&traffic)));
    }
}

/// A request to read has no body, so it arrives in one piece.
async fn relay(
    mut client: TcpStream,
    server: String,
    traffic: Arc<Traffic>,
) -> std::io::Result<()> {
    let mut server = TcpStream::connect(server).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (mut request, mut reply) = (vec![0; 1 << 16], vec![0; 1 << 20]);
    loop {
        tokio::select! {
            read = client.read(&mut request) => {
                let len @ 1.. = read? else { return Ok(()) };
                traffic.requests.fetch_add(1, Relaxed);
                tokio::time::sleep(DELAY).await;
                server.write_all(&request[..len]).await?;
            }
            read = server.read(&mut reply) => {
                let len @ 1.. = read? else { return Ok(()) };
                traffic.bytes.fetch_add(len as u64, Relaxed);
                client.write_all(&reply[..len]).await?;
            }
        }
    }
}

pub(crate) fn register_for_parquet(ctx: &SessionContext, endpoint: &str) {
    let url = format!("s3://{BUCKET}").parse().unwrap();
    ctx.register_object_store(&url, Arc::new(SameClient(client(endpoint))));
}

/// Gives Parquet the S3 client that Lance uses, which is one release of `object_store` ahead.
#[derive(Debug)]
struct SameClient(AmazonS3);

impl std::fmt::Display for SameClient {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

fn failed(source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> object_store::Error {
    object_store::Error::Generic {
        store: "S3",
        source: source.into(),
    }
}

fn only_reads<T>() -> Result<T> {
    Err(failed("the benchmark reads single files"))
}

#[async_trait]
impl ObjectStore for SameClient {
    async fn get_opts(&self, location: &Path, options: GetOptions) -> Result<GetResult> {
        let range = options.range.map(|range| match range {
            GetRange::Bounded(Range { start, end }) => newer::GetRange::Bounded(start..end),
            GetRange::Offset(start) => newer::GetRange::Offset(start),
            GetRange::Suffix(len) => newer::GetRange::Suffix(len),
        });
        let options = newer::GetOptions {
            range,
            head: options.head,
            ..Default::default()
        };
        let found = self
            .0
            .get_opts(&location.as_ref().into(), options)
            .await
            .map_err(failed)?;
        let newer::ObjectMeta {
            last_modified,
            size,
            e_tag,
            version,
            ..
        } = found.meta.clone();
        Ok(GetResult {
            meta: ObjectMeta {
                location: location.clone(),
                last_modified,
                size,
                e_tag,
                version,
            },
            range: found.range.clone(),
            attributes: Default::default(),
            payload: GetResultPayload::Stream(found.into_stream().map_err(failed).boxed()),
        })
    }

    async fn put_opts(&self, _: &Path, _: PutPayload, _: PutOptions) -> Result<PutResult> {
        only_reads()
    }

    async fn put_multipart_opts(
        &self,
        _: &Path,
        _: PutMultipartOptions,
    ) -> Result<Box<dyn MultipartUpload>> {
        only_reads()
    }

    fn delete_stream(
        &self,
        _: BoxStream<'static, Result<Path>>,
    ) -> BoxStream<'static, Result<Path>> {
        futures::stream::iter([only_reads()]).boxed()
    }

    fn list(&self, _: Option<&Path>) -> BoxStream<'static, Result<ObjectMeta>> {
        futures::stream::iter([only_reads()]).boxed()
    }

    async fn list_with_delimiter(&self, _: Option<&Path>) -> Result<ListResult> {
        only_reads()
    }

    async fn copy_opts(&self, _: &Path, _: &Path, _: CopyOptions) -> Result<()> {
        only_reads()
    }
}
