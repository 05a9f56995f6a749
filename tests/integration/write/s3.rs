//! Reading, writing and racing on an S3 server.

use std::sync::Arc;

use arrow::array::Int64Array;
use datafusion_lance::{CommitBuilder, InsertBuilder, Transaction, WriteMode};
use futures::future::join_all;
use lance::dataset::builder::DatasetBuilder;

use super::scratch::*;
use crate::s3_server::S3Server;

async fn stored_ids(server: &S3Server, name: &str) -> Vec<i64> {
    let dataset = DatasetBuilder::from_uri(server.uri(name)).with_storage_options(server.options());
    integers(&read(&dataset.load().await.unwrap().scan()).await, "id")
}

fn builder<'a>(server: &S3Server, uri: &'a str) -> InsertBuilder<'a> {
    let options = server.options().into_iter();
    options.fold(InsertBuilder::new(uri), |builder, (key, value)| {
        builder.with_option(key, value)
    })
}

#[tokio::test(flavor = "multi_thread")]
async fn sql_and_transactions() {
    let (server, context) = (S3Server::start().await, session());
    // The spelling of DataFusion's own command line.
    let options = server
        .options()
        .into_iter()
        .map(|(key, value)| format!("'{}' '{value}'", key.replacen("aws_", "aws.", 1)));
    let (uri, options) = (server.uri("t.lance"), Vec::from_iter(options).join(", "));
    let create = format!(
        "CREATE EXTERNAL TABLE t (id BIGINT PRIMARY KEY, p BIGINT) STORED AS LANCE PARTITIONED BY (p) \
         LOCATION '{uri}' OPTIONS ({options})"
    );
    run(&context, &create).await.unwrap();
    count(
        &context,
        "INSERT INTO t SELECT value, value % 2 FROM range(6)",
    )
    .await;
    count(&context, "REPLACE INTO t VALUES (5, 7), (6, 7)").await;
    let found = run(&context, "SELECT id FROM t WHERE p = 7").await.unwrap();
    assert_eq!(integers(&found[0], "id"), [5, 6]);
    assert_eq!(stored_ids(&server, "t.lance").await, [0, 2, 4, 1, 3, 5, 6]);
    let plan = run(&context, "EXPLAIN VERBOSE INSERT INTO t SELECT * FROM t")
        .await
        .unwrap();
    let secret = &server.options()["aws_secret_access_key"];
    assert!(
        !arrow::util::pretty::pretty_format_batches(&plan)
            .unwrap()
            .to_string()
            .contains(secret)
    );

    // Large enough for a multipart upload.
    let scattered = Int64Array::from_iter_values(
        (0..800_000_i64).map(|n| n.wrapping_mul(0x5851_f42d_4c95_7f2d)),
    );
    let uri = server.uri("large.lance");
    let staged = builder(&server, &uri)
        .execute_uncommitted(vec![batch([("id", Arc::new(scattered.clone()) as _)])])
        .await;
    let bytes = staged.unwrap().to_bytes().unwrap();
    assert!(!String::from_utf8_lossy(&bytes).contains(secret));
    let commit = server
        .options()
        .into_iter()
        .fold(CommitBuilder::new(&uri), |commit, (key, value)| {
            commit.with_option(key, value)
        });
    for _ in 0..2 {
        assert_eq!(
            commit
                .clone()
                .execute(Transaction::from_bytes(&bytes).unwrap())
                .await
                .unwrap()
                .version_id(),
            1
        );
    }
    assert!(stored_ids(&server, "large.lance").await == scattered.values().to_vec());
}

#[tokio::test(flavor = "multi_thread")]
async fn races() {
    let server = S3Server::start().await;
    for (name, how, winners) in [
        ("created.lance", WriteMode::Create, 1),
        ("appended.lance", WriteMode::Append, 8),
    ] {
        let (uri, params) = (server.uri(name), mode(how));
        let builder = builder(&server, &uri).with_params(&params);
        let results = join_all((0..8).map(|id| builder.execute(vec![ids([id])]))).await;
        let won = Vec::from_iter(
            (0..)
                .zip(results)
                .filter_map(|(id, result)| result.ok().map(|_| id)),
        );
        assert_eq!(
            (won.len(), sorted(stored_ids(&server, name).await)),
            (winners, won)
        );
    }

    #[cfg(feature = "cli")]
    {
        builder(&server, &server.uri("race/t.lance"))
            .execute(vec![ids([])])
            .await
            .unwrap();
        super::processes::race(|sql| {
            let mut command = super::processes::lance_sql(&server.uri("race"), sql);
            command.envs(server.environment());
            command
        });
        assert_eq!(
            sorted(stored_ids(&server, "race/t.lance").await),
            Vec::from_iter(0..200)
        );
    }
}
