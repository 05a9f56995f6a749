//! Random tables and the changes made to them.

use arrow::array::{Array, AsArray, StructArray, UInt64Array, make_array};
use arrow::buffer::NullBuffer;
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Schema};
use lance::dataset::optimize::{CompactionOptions, compact_files};
use lance::dataset::transaction::Operation;
use lance::dataset::{ColumnAlteration, NewColumnTransform, UpdateBuilder};
use lance_file::version::LanceFileVersion::{self, Legacy, V2_0, V2_1, V2_2};
use lance_table::feature_flags::{FLAG_UNSTABLE_DATA_OVERLAY_FILES, can_read_dataset};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::scan::*;

pub(super) struct Case {
    pub(super) random: StdRng,
    pub(super) stored: Stored,
    version: LanceFileVersion,
    next_id: i64,
    pub(super) history: Vec<String>,
}

fn rows_for(random: &mut StdRng, schema: &Schema, ids: std::ops::Range<i64>) -> RecordBatch {
    let rows = ids.clone().count();
    let longest = if rows < 1000 { 20_000 } else { 200 };
    let arrays = schema
        .fields()
        .iter()
        .map(|field| match field.is_nullable() {
            // `id`, and the columns computed from it.
            false => longs(ids.clone()),
            true => random::column(random, field.data_type(), rows, longest),
        });
    RecordBatch::try_new(Arc::new(schema.clone()), arrays.collect()).unwrap()
}

impl Case {
    pub(super) async fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        // Six seeds go through all the types, and each round meets other versions.
        let version = [V2_2, V2_1, V2_2, V2_0, V2_2, Legacy][(seed + seed / 6) as usize % 6];
        let mut types: Vec<_> = random::flat_types()
            .into_iter()
            .chain(random::other_types())
            .collect();
        // Legacy files keep one dictionary for the whole dataset, and no NULL structs.
        types.retain(|t| {
            version != Legacy || !matches!(t, DataType::Dictionary(..) | DataType::Struct(_))
        });
        let chosen = types
            .iter()
            .cycle()
            .skip(seed as usize * 5)
            .take(5)
            // Nor does 2.0 keep NULL structs.
            .filter(|t| version != V2_0 || !matches!(t, DataType::Struct(_)))
            .chain([&DataType::Utf8]);
        let fields = chosen
            .enumerate()
            .map(|(index, data_type)| Field::new(format!("c{index}"), data_type.clone(), true));
        let fixed = [
            Field::new("id", DataType::Int64, false),
            Field::new("n", DataType::Int32, true),
        ];
        let schema = Schema::new(fixed.into_iter().chain(fields).collect::<Vec<_>>());
        let next_id = *[300, 20_000, 20_000].choose(&mut random).unwrap();
        let params = WriteParams {
            data_storage_version: Some(version),
            enable_stable_row_ids: random.random_bool(0.4),
            max_rows_per_file: *[next_id as usize / 5, 1 << 20].choose(&mut random).unwrap(),
            ..Default::default()
        };
        let history = vec![format!(
            "seed {seed}: {version}, stable row ids {}, {schema}",
            params.enable_stable_row_ids
        )];
        let stored = Stored::with(rows_for(&mut random, &schema, 0..next_id), params).await;
        Self {
            random,
            stored,
            version,
            next_id,
            history,
        }
    }

    fn some_ids(&mut self) -> String {
        let start = self.random.random_range(0..self.next_id);
        match self.random.random_range(0..2) {
            0 => format!("id % 7 = {}", start % 7),
            _ => format!("id >= {start} AND id < {}", start + self.next_id / 3),
        }
    }

    pub(super) fn some_column(&mut self) -> Field {
        let schema = Schema::from(self.stored.dataset.schema());
        schema.fields()[2..]
            .choose(&mut self.random)
            .unwrap()
            .as_ref()
            .clone()
    }

    /// Changes the dataset, mostly through Lance itself.
    pub(super) async fn change(&mut self, step: usize) {
        let (ids, column) = (self.some_ids(), self.some_column());
        let schema = Schema::from(self.stored.dataset.schema());
        let kind = self.random.random_range(0..13);
        self.history
            .push(format!("change {kind} with {ids} and {}", column.name()));
        let dataset = &mut self.stored.dataset;
        match kind {
            0..=2 => {
                let first = self.next_id;
                self.next_id += *[1, 200, 9000].choose(&mut self.random).unwrap();
                let rows = rows_for(&mut self.random, &schema, first..self.next_id);
                // We refuse the NULLs that a legacy file would lose.
                if kind == 0 || self.version == Legacy {
                    self.stored.append(rows).await;
                } else {
                    let ctx = self.stored.plain().await;
                    ctx.register_batch("source", rows).unwrap();
                    run(&ctx, "INSERT INTO t SELECT * FROM source").await;
                }
            }
            3 | 4 => drop(dataset.delete(&ids).await.unwrap()),
            5 => {
                let update = UpdateBuilder::new(Arc::new(dataset.clone()))
                    .update_where(&ids)
                    .unwrap();
                update
                    .set("n", "CAST(id % 11 AS INT)")
                    .unwrap()
                    .build()
                    .unwrap()
                    .execute()
                    .await
                    .unwrap();
            }
            6 => drop(
                compact_files(dataset, CompactionOptions::default(), None)
                    .await
                    .unwrap(),
            ),
            7 => {
                let name = format!("added{step}");
                let transform = match self.version == Legacy || self.random.random_bool(0.5) {
                    true => NewColumnTransform::SqlExpressions(vec![(name, "id / 100".into())]),
                    false => NewColumnTransform::AllNulls(Arc::new(Schema::new(vec![
                        column.with_name(name),
                    ]))),
                };
                dataset.add_columns(transform, None, None).await.unwrap();
            }
            8 if schema.fields().len() > 5 => dataset.drop_columns(&[column.name()]).await.unwrap(),
            9 => {
                let renamed =
                    ColumnAlteration::new(column.name().clone()).rename(format!("renamed{step}"));
                dataset.alter_columns(&[renamed]).await.unwrap();
            }
            // A release build of Lance refuses overlays, unless an environment variable allows them.
            10 | 11
                if matches!(self.version, V2_1 | V2_2)
                    && can_read_dataset(FLAG_UNSTABLE_DATA_OVERLAY_FILES) =>
            {
                self.overlay().await
            }
            _ => self.index(column).await,
        }
        self.stored.dataset.checkout_latest().await.unwrap();
    }

    async fn overlay(&mut self) {
        let dataset = Arc::new(self.stored.dataset.clone());
        let Some(fragment) = dataset.get_fragments().into_iter().next() else {
            return;
        };
        let rows = (0..fragment.physical_rows().await.unwrap() as u64).step_by(13);
        let addresses =
            UInt64Array::from_iter_values(rows.map(|row| (fragment.id() as u64) << 32 | row));
        let values = random::column(&mut self.random, &DataType::Int32, addresses.len(), 0);
        let mut overlay = fragment
            .write_overlay(&dataset.schema().project(&["n"]).unwrap())
            .await
            .unwrap();
        overlay
            .write_batch(&batch([("_rowaddr", Arc::new(addresses)), ("n", values)]))
            .await
            .unwrap();
        let operation = Operation::DataOverlay {
            groups: overlay.finish().await.unwrap().into_iter().collect(),
        };
        let version = Some(dataset.version_id());
        Dataset::commit(
            dataset,
            operation,
            version,
            None,
            None,
            Arc::default(),
            false,
        )
        .await
        .unwrap();
    }

    pub(super) async fn index(&mut self, column: Field) {
        use BuiltinIndexType::{BTree, Bitmap, BloomFilter, LabelList, NGram, ZoneMap};
        let kinds = match column.data_type() {
            DataType::List(_) => vec![LabelList],
            DataType::Utf8 => vec![NGram, NGram, BTree, Bitmap, ZoneMap, BloomFilter],
            _ => vec![BTree, Bitmap, ZoneMap, BloomFilter],
        };
        let kind = kinds.choose(&mut self.random).unwrap().clone();
        // Lance does not index every type with every kind.
        let made = self.stored.index(column.name(), kind.clone()).await;
        self.history
            .push(format!("{kind:?} on {}: {}", column.name(), made.is_ok()));
    }

    /// Twelve seeds go through each kind of index, over some fragments and over all.
    pub(super) async fn index_by_seed(&mut self, seed: u64) {
        use BuiltinIndexType::{BTree, Bitmap, BloomFilter, LabelList, NGram, ZoneMap};
        let kind =
            [BTree, Bitmap, ZoneMap, BloomFilter, NGram, LabelList][seed as usize % 6].clone();
        let schema = Schema::from(self.stored.dataset.schema());
        let wanted = match kind {
            LabelList => DataType::new_list(DataType::Int64, true),
            _ => DataType::Utf8,
        };
        // Legacy files have fewer types, and a change may have dropped the column.
        let Some(column) = schema
            .fields()
            .iter()
            .rfind(|field| *field.data_type() == wanted)
        else {
            return;
        };
        self.history.push(format!("{kind:?} on {}", column.name()));
        self.stored.index(column.name(), kind).await.unwrap();
        if (seed / 6).is_multiple_of(2) {
            let first = self.next_id;
            self.next_id += 200;
            let rows = rows_for(&mut self.random, &schema, first..self.next_id);
            self.stored.append(rows).await;
        }
    }

    pub(super) async fn change_statistics(&mut self, seed: u64) {
        match seed % 4 {
            0 => drop(std::fs::remove_dir_all(
                self.stored.folder.path().join("_stats"),
            )),
            kind => {
                self.stored.provider().await.analyze().await.unwrap();
                for pack in self.stored.files_in("_stats").iter().filter(|_| kind == 3) {
                    let mut bytes = std::fs::read(pack).unwrap();
                    let at = self.random.random_range(0..bytes.len());
                    bytes[at] ^= 4;
                    std::fs::write(pack, bytes).unwrap();
                }
            }
        }
    }

    /// The rows as Lance's scanner reads them with no filter.
    pub(super) async fn expected(&self, schema: &Arc<Schema>) -> RecordBatch {
        let read = self.stored.dataset.scan().try_into_batch().await.unwrap();
        let arrays = read.columns().iter().zip(schema.fields());
        let arrays =
            arrays.map(|(array, field)| with_null_fields(cast(array, field.data_type()).unwrap()));
        RecordBatch::try_new(Arc::clone(schema), arrays.collect()).unwrap()
    }
}

/// DataFusion reads the field underneath a NULL struct, where we give NULL.
fn with_null_fields(array: ArrayRef) -> ArrayRef {
    let Some(parent) = array.as_struct_opt() else {
        return array;
    };
    let children = parent.columns().iter().map(|child| {
        let nulls = NullBuffer::union(parent.nulls(), child.nulls());
        make_array(child.to_data().into_builder().nulls(nulls).build().unwrap())
    });
    Arc::new(StructArray::new(
        parent.fields().clone(),
        children.collect(),
        parent.nulls().cloned(),
    ))
}
