//! The order in which a local commit reaches the disk, seen in the system calls of `lance-sql`.

use std::path::Path;
use std::process::Command;

use super::processes::lance_sql;
use super::scratch::*;

#[test]
fn files_then_folders_then_the_manifest_are_synced_before_the_answer() {
    let (folder, build) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let folder = folder.path().canonicalize().unwrap();
    let library = build.path().join("sync_calls.so");
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/integration/write/sync_calls.c");
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]);
    assert!(
        compiler
            .args([&library, &source])
            .status()
            .unwrap()
            .success()
    );
    let traced = |sql: &str| {
        let mut command = lance_sql(
            folder.to_str().unwrap(),
            &format!("{sql}; SELECT 1 AS done"),
        );
        let output = command.env("LD_PRELOAD", &library).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap()
    };

    for sql in [
        "CREATE TABLE t AS SELECT value AS id FROM range(9)",
        "INSERT INTO t VALUES (9)",
        "UPDATE t SET id = 10 WHERE id = 3",
        "CREATE INDEX by_id ON t (id)",
        "OPTIMIZE t",
    ] {
        let before = files_under(&folder);
        let calls = traced(sql);
        let (staging, rest) = calls.rsplit_once("publishing ").expect(sql);
        let (manifest, rest) = rest.split_once('\n').unwrap();
        let (published, _) = rest.split_once('{').unwrap();
        let was_synced = |calls: &str, path: &Path| {
            let call = format!("synced {}\n", path.display());
            assert!(calls.contains(&call), "{sql}: no {call} in\n{calls}");
        };
        let mut needed = &files_under(&folder) - &before;
        needed.retain(|file| {
            ["/data/", "/_deletions/", "/_indices/"]
                .iter()
                .any(|f| file.contains(f))
        });
        assert!(!needed.is_empty());
        for file in &needed {
            let table = folder.join("t.lance");
            for path in Path::new(file)
                .ancestors()
                .take_while(|path| *path != table)
            {
                was_synced(staging, path);
            }
        }
        was_synced(staging, Path::new(manifest));
        was_synced(published, &folder.join("t.lance/_versions"));
    }

    let calls = traced("SET lance.sync_writes = false; UPDATE t SET id = 11 WHERE id = 4");
    assert!(
        calls.contains("publishing") && !calls.contains("synced"),
        "{calls}"
    );
}
