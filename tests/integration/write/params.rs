//! Each field of `WriteParams`, and the table options that spell them in SQL.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use arrow::array::RecordBatch;
use async_trait::async_trait;
use datafusion_lance::{Dataset, InsertBuilder, WriteMode, WriteParams};
use lance::dataset::AutoCleanupParams;
use lance::dataset::progress::WriteFragmentProgress;
use lance::session::Session;
use lance_file::version::LanceFileVersion;
use lance_io::object_store::ObjectStoreParams;
use lance_table::format::{BasePath, Fragment};
use lance_table::io::commit::{CommitError, CommitLease, CommitLock, ManifestNamingScheme};

use super::scratch::*;

async fn write(table: &Scratch, params: WriteParams, rows: RecordBatch) -> Dataset {
    InsertBuilder::new(&table.uri)
        .with_params(&params)
        .execute(vec![rows])
        .await
        .unwrap()
}

fn fragment_rows(dataset: &Dataset) -> Vec<usize> {
    dataset
        .fragments()
        .iter()
        .map(|fragment| fragment.physical_rows.unwrap())
        .collect()
}

fn appending() -> WriteParams {
    mode(WriteMode::Append)
}

#[tokio::test]
async fn files_are_cut_by_rows_and_by_bytes() {
    let table = Scratch::new();
    let by_rows = write(
        &table,
        WriteParams {
            max_rows_per_file: 40,
            ..appending()
        },
        ids(0..100),
    )
    .await;
    assert_eq!(fragment_rows(&by_rows), [40, 40, 20]);
    let zero = WriteParams {
        max_rows_per_file: 0,
        ..appending()
    };
    assert_error(
        InsertBuilder::new(&table.uri)
            .with_params(&zero)
            .execute(vec![ids([1])])
            .await,
        "above 0",
    );

    let (table, limit) = (Scratch::new(), 100_000);
    let scattered = |n: i64| n.wrapping_mul(0x5851_f42d_4c95_7f2d);
    let batches = (0..40)
        .map(|b| ids((b * 2500..(b + 1) * 2500).map(scattered)))
        .collect();
    let params = WriteParams {
        max_bytes_per_file: limit,
        ..appending()
    };
    let by_bytes = InsertBuilder::new(&table.uri)
        .with_params(&params)
        .execute(batches)
        .await
        .unwrap();
    let sizes = by_bytes
        .fragments()
        .iter()
        .map(|f| f.files[0].file_size_bytes.get().unwrap().get() as usize);
    assert!(
        sizes
            .rev()
            .skip(1)
            .all(|size| (limit / 2..limit * 3 / 2).contains(&size))
    );
    assert!(by_bytes.count_fragments() >= 6);
    assert_eq!(
        table.column("id").await,
        Vec::from_iter((0..100_000).map(scattered))
    );
}

#[tokio::test]
async fn file_versions_and_the_row_groups_of_legacy_files() {
    for version in [
        LanceFileVersion::Legacy,
        LanceFileVersion::V2_0,
        LanceFileVersion::V2_1,
        LanceFileVersion::V2_2,
    ] {
        let table = Scratch::new();
        let params = WriteParams {
            data_storage_version: Some(version),
            max_rows_per_group: 30,
            ..appending()
        };
        write(&table, params, ids(0..100)).await;
        let dataset = write(&table, appending(), ids(100..110)).await;
        assert_eq!(
            dataset.manifest.data_storage_format.lance_file_format(),
            version.resolve()
        );
        assert_eq!(
            Fragment::try_infer_version(dataset.fragments()).unwrap(),
            Some(version.resolve())
        );
        assert_eq!(table.column("id").await, Vec::from_iter(0..110));
        if version == LanceFileVersion::Legacy {
            let (store, path) = (
                dataset.object_store(None).await.unwrap(),
                &dataset.fragments()[0].files[0].path,
            );
            let (path, schema) = (
                dataset.data_dir().join(path.as_str()),
                dataset.schema().clone(),
            );
            let file =
                lance_file::versions::v1::reader::FileReader::try_new(&store, &path, schema).await;
            assert_eq!(file.unwrap().num_batches(), 4);
        }
    }
}

#[tokio::test]
async fn flags_and_properties() {
    for flag in [false, true] {
        let properties = HashMap::from([("job".to_owned(), "nightly".to_owned())]);
        let params = WriteParams {
            enable_stable_row_ids: flag,
            enable_v2_manifest_paths: flag,
            ..appending()
        };
        let table = Scratch::new();
        write(
            &table,
            params.with_transaction_properties(properties.clone()),
            ids([1]),
        )
        .await;
        let dataset = table.dataset().await;
        assert_eq!(dataset.manifest.uses_stable_row_ids(), flag);
        assert_eq!(
            dataset.manifest_location().naming_scheme == ManifestNamingScheme::V2,
            flag
        );
        let recorded = dataset
            .read_transaction()
            .await
            .unwrap()
            .unwrap()
            .transaction_properties;
        assert_eq!(recorded.as_deref(), Some(&properties));
        assert_eq!(
            write(&table, appending(), ids([2]))
                .await
                .manifest
                .uses_stable_row_ids(),
            flag
        );
    }
}

#[tokio::test]
async fn auto_cleanup_runs_unless_it_is_skipped() {
    let table = Scratch::new();
    let auto_cleanup = Some(AutoCleanupParams {
        interval: 1,
        older_than: chrono::TimeDelta::zero(),
    });
    write(
        &table,
        WriteParams {
            auto_cleanup,
            ..appending()
        },
        ids([0]),
    )
    .await;
    for id in 1..4 {
        write(
            &table,
            WriteParams {
                skip_auto_cleanup: true,
                ..appending()
            },
            ids([id]),
        )
        .await;
    }
    assert_eq!(table.dataset().await.versions().await.unwrap().len(), 4);
    write(&table, appending(), ids([4])).await;
    assert!(table.dataset().await.versions().await.unwrap().len() <= 2);
    assert_eq!(table.column("id").await, [0, 1, 2, 3, 4]);
}

#[derive(Debug, Default)]
struct Calls(Mutex<Vec<Option<usize>>>, AtomicUsize);

#[async_trait]
impl WriteFragmentProgress for Calls {
    async fn begin(&self, _: &Fragment) -> lance::Result<()> {
        self.1.fetch_add(1, SeqCst);
        Ok(())
    }

    async fn complete(&self, fragment: &Fragment) -> lance::Result<()> {
        self.0.lock().unwrap().push(fragment.physical_rows);
        Ok(())
    }
}

#[derive(Debug, Default)]
struct Lock(Arc<Mutex<Vec<u64>>>);

#[async_trait]
impl CommitLock for Lock {
    type Lease = Self;

    async fn lock(&self, version: u64) -> Result<Self, CommitError> {
        self.0.lock().unwrap().push(version);
        Ok(Self::default())
    }
}

#[async_trait]
impl CommitLease for Lock {
    async fn release(&self, _: bool) -> Result<(), CommitError> {
        Ok(())
    }
}

#[tokio::test]
async fn the_callers_hooks_session_and_store_are_used() {
    let (table, calls, locked) = (
        Scratch::new(),
        Arc::new(Calls::default()),
        Arc::new(Mutex::new(vec![])),
    );
    let session = Arc::new(Session::default());
    let params = WriteParams {
        max_rows_per_file: 5,
        progress: Arc::clone(&calls) as _,
        commit_handler: Some(Arc::new(Lock(Arc::clone(&locked)))),
        session: Some(Arc::clone(&session)),
        store_params: Some(ObjectStoreParams {
            block_size: Some(12_345),
            ..Default::default()
        }),
        ..appending()
    };
    let dataset = write(&table, params, ids(0..10)).await;
    assert_eq!(
        (calls.1.load(SeqCst), calls.0.lock().unwrap().clone()),
        (2, vec![Some(5); 2])
    );
    assert!(Arc::ptr_eq(&dataset.session(), &session));
    assert_eq!(
        dataset.object_store(None).await.unwrap().block_size(),
        12_345
    );

    // A dataset keeps its own handler, and its store is as it was.
    let params = appending();
    let builder = InsertBuilder::new(Arc::new(dataset)).with_params(&params);
    builder
        .execute(vec![ids([10])])
        .await
        .unwrap()
        .delete("id < 10")
        .await
        .unwrap();
    assert_eq!(*locked.lock().unwrap(), [1, 2, 3]);
    assert_eq!(table.column("id").await, [10]);
}

#[tokio::test]
async fn files_go_to_their_bases_in_turn() {
    let table = Scratch::new();
    let path = |name| table.folder.path().join(name);
    let base = |id, name: &'static str| {
        BasePath::new(
            id,
            path(name).to_str().unwrap().into(),
            Some(name.into()),
            false,
        )
    };
    let counts = || ["hot", "cold"].map(|name| files_under(&path(name)).len());
    let params = WriteParams {
        max_rows_per_file: 1,
        ..appending()
    };
    let create = params
        .clone()
        .with_initial_bases(vec![base(1, "hot"), base(2, "cold")]);
    write(
        &table,
        create.clone().with_target_bases(vec![1, 2]),
        ids(0..4),
    )
    .await;
    assert_eq!(counts(), [2, 2]);
    write(
        &table,
        params
            .clone()
            .with_target_base_names_or_paths(vec!["cold".into()]),
        ids(4..6),
    )
    .await;
    assert_eq!(counts(), [2, 4]);
    assert_eq!(table.column("id").await, Vec::from_iter(0..6));
    for (wrong, error) in [
        (create, "only when a table is created"),
        (params.clone().with_target_bases(vec![7]), "7"),
        (
            params.with_target_base_names_or_paths(vec!["warm".into()]),
            "no base 'warm'",
        ),
    ] {
        assert_error(
            InsertBuilder::new(&table.uri)
                .with_params(&wrong)
                .execute(vec![ids([9])])
                .await,
            error,
        );
    }
}

#[tokio::test]
async fn table_options_are_stored_for_later_writers() {
    let base = tempfile::tempdir().unwrap();
    let options = format!(
        "OPTIONS (max_rows_per_file '2', data_storage_version '2.1', enable_stable_row_ids 'true', \
         enable_v2_manifest_paths 'false', auto_cleanup_interval '50', auto_cleanup_older_than '3d', \
         sync_writes 'false', 'transaction_properties.job' 'setup', aws_secret_access_key 'hush', \
         initial_bases 'far={}', target_base_names_or_paths 'far')",
        base.path().display()
    );
    let table = Scratch::create(&session(), "id BIGINT", &options).await;
    let created = table
        .dataset()
        .await
        .read_transaction()
        .await
        .unwrap()
        .unwrap();
    assert_eq!(created.transaction_properties.unwrap()["job"], "setup");
    count(
        &table.session().await,
        "INSERT OVERWRITE t VALUES (1), (2), (3)",
    )
    .await;
    let dataset = write(&table, appending(), ids(4..7)).await;
    assert_eq!(fragment_rows(&dataset), [2, 1, 2, 1]);
    assert_eq!(files_under(base.path()).len(), 4);
    assert_eq!(
        dataset.manifest.data_storage_format.lance_file_format(),
        LanceFileVersion::V2_1.resolve()
    );
    assert!(dataset.manifest.uses_stable_row_ids());
    assert_eq!(
        dataset.manifest_location().naming_scheme,
        ManifestNamingScheme::V1
    );
    assert_eq!(dataset.config()["lance.auto_cleanup.interval"], "50");
    assert_eq!(dataset.config()["lance.auto_cleanup.older_than"], "3days");
    assert!(!format!("{:?}", dataset.manifest).contains("hush"));
}
