//! A damaged data file gives an error that names it. `FLIPS=100000` fuzzes for longer.

use std::panic::catch_unwind;
use std::path::Path;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::datatypes::DataType;
use lance_file::version::LanceFileVersion;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

fn name_of(path: &Path) -> &str {
    path.file_name().unwrap().to_str().unwrap()
}

#[tokio::test]
async fn a_truncated_or_missing_file_is_named() {
    for version in [
        LanceFileVersion::Legacy,
        LanceFileVersion::V2_0,
        LanceFileVersion::V2_2,
    ] {
        let params = WriteParams {
            data_storage_version: Some(version),
            ..Default::default()
        };
        let stored = Stored::with(counting(2 * ZONE), params).await;
        let (file, warm) = (stored.data_file(0), stored.plain().await);
        run(&warm, "SELECT sum(v) FROM t").await;
        let bytes = std::fs::read(&file).unwrap();
        for len in [bytes.len() - 1, bytes.len() / 2, 0] {
            std::fs::write(&file, &bytes[..len]).unwrap();
            let message = error(&stored.plain().await, "SELECT sum(v) FROM t").await;
            assert!(
                message.contains(name_of(&file)),
                "{version}, {len}: {message}"
            );
        }
        assert!(
            error(&warm, "SELECT sum(v) FROM t")
                .await
                .contains(name_of(&file))
        );
        std::fs::remove_file(&file).unwrap();
        assert!(
            error(&warm, "SELECT sum(v) FROM t")
                .await
                .contains(name_of(&file))
        );
    }
}

/// Whether a panic at `file` is this repository's, wherever its sources lie. Cargo names those by
/// relative paths. Other tests run at the same time, so of the tests only this file counts.
fn is_ours(file: &str) -> bool {
    let (root, path) = (Path::new(env!("CARGO_MANIFEST_DIR")), Path::new(file));
    let is_other_test = file != file!() && path.iter().any(|part| part == "tests");
    path.is_relative() && root.join(path).is_file() && !is_other_test
}

/// Unless checksums are verified, damage may also read as other values.
#[tokio::test]
async fn damaged_bytes_cause_no_panic_in_our_code() {
    static OUR_PANICS: AtomicUsize = AtomicUsize::new(0);
    // The reader turns panics into errors, so they are counted where they begin.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let counts = panic.location().is_some_and(|at| is_ours(at.file()));
        OUR_PANICS.fetch_add(usize::from(counts), Ordering::Relaxed);
        report(panic);
    }));
    // The count sees a panic of ours that is caught, and not a dependency's.
    catch_unwind::<_, ()>(|| panic!("on purpose")).unwrap_err();
    assert_eq!(OUR_PANICS.swap(0, Ordering::Relaxed), 1);
    catch_unwind(|| arrow::buffer::Buffer::default().slice(1)).unwrap_err();
    assert_eq!(OUR_PANICS.load(Ordering::Relaxed), 0);

    let flips: usize = std::env::var("FLIPS").map_or(900, |flips| flips.parse().unwrap());
    let mut errors = 0;
    for seed in 0..flips / 50 {
        let random = &mut StdRng::seed_from_u64(seed as u64);
        let column = match seed % 6 {
            0 | 2 => random::column(random, &DataType::Utf8, 3000, 80),
            1 => random::column(random, &DataType::Int32, 3000, 80),
            3 => random::column(random, &DataType::Boolean, 3000, 80),
            4 => random::lists(random, &DataType::Int32, 1000),
            _ => random::long_text(random, 100),
        };
        let stored = Stored::new(batch([("c", column)])).await;
        let file = stored.data_file(0);
        let clean = std::fs::read(&file).unwrap();
        for flip in 0..50 {
            let mut bytes = clean.clone();
            // Most structure is at the two ends.
            let distance =
                random.random_range(0..bytes.len().min([150, 400, usize::MAX][flip % 3]));
            let at = if flip % 3 == 1 {
                bytes.len() - 1 - distance
            } else {
                distance
            };
            bytes[at] ^= random.random_range(1..=u8::MAX);
            std::fs::write(&file, bytes).unwrap();
            let ctx = stored.plain().await;
            if let Err(error) = ctx.table("t").await.unwrap().collect().await {
                assert!(
                    error.to_string().contains(name_of(&file)),
                    "seed {seed}, byte {at}: {error}"
                );
                errors += 1;
            }
        }
    }
    assert_eq!(OUR_PANICS.load(Ordering::Relaxed), 0);
    assert!(errors > flips / 10, "{errors}");
}
