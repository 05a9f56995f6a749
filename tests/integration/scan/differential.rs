//! Random tables, histories and queries give what a `MemTable` of the same rows gives.
//!
//! `SEEDS=100..200` tries other seeds.

use arrow::array::{Array, AsArray, StructArray, UInt64Array, make_array};
use arrow::buffer::NullBuffer;
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::{DataType, Field, Schema};
use arrow::row::{RowConverter, SortField};
use datafusion::catalog::TableProvider;
use datafusion::common::ScalarValue;
use datafusion::datasource::MemTable;
use datafusion::error::Result;
use datafusion::functions::core::expr_ext::FieldAccessor;
use datafusion::functions_aggregate::expr_fn::{count, max, min};
use datafusion::logical_expr::{ColumnarValue, Operator, Volatility, binary_expr, create_udf};
use datafusion::prelude::{DataFrame, Expr, JoinType, array_has, col, contains, ident, lit};
use lance::dataset::optimize::{CompactionOptions, compact_files};
use lance::dataset::transaction::Operation;
use lance::dataset::{ColumnAlteration, NewColumnTransform, UpdateBuilder};
use lance_file::version::LanceFileVersion::{self, Legacy, V2_0, V2_1, V2_2};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::*;

const QUERIES: usize = 45;

struct Case {
    random: StdRng,
    stored: Stored,
    version: LanceFileVersion,
    next_id: i64,
    history: Vec<String>,
}

fn rows_for(random: &mut StdRng, schema: &Schema, ids: std::ops::Range<i64>) -> RecordBatch {
    let rows = ids.clone().count();
    let longest = if rows < 1000 { 20_000 } else { 200 };
    let arrays = schema
        .fields()
        .iter()
        .map(|field| match field.name().as_str() {
            "id" => longs(ids.clone()),
            _ => random::column(random, field.data_type(), rows, longest),
        });
    RecordBatch::try_new(Arc::new(schema.clone()), arrays.collect()).unwrap()
}

impl Case {
    async fn new(seed: u64) -> Self {
        let mut random = StdRng::seed_from_u64(seed);
        let version = [V2_2, V2_1, V2_2, V2_0, V2_2, Legacy][seed as usize % 6];
        let mut types: Vec<_> = random::flat_types()
            .into_iter()
            .chain(random::other_types())
            .collect();
        // Legacy files keep one dictionary for the whole dataset, and no NULL structs.
        types.retain(|t| {
            version != Legacy || !matches!(t, DataType::Dictionary(..) | DataType::Struct(_))
        });
        // Successive seeds go through all the types.
        let chosen = types
            .iter()
            .cycle()
            .skip(seed as usize * 5)
            .take(5)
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

    fn some_column(&mut self) -> Field {
        let schema = Schema::from(self.stored.dataset.schema());
        schema.fields()[2..]
            .choose(&mut self.random)
            .unwrap()
            .as_ref()
            .clone()
    }

    /// Changes the dataset, mostly through Lance itself.
    async fn change(&mut self, step: usize) {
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
                if kind == 0 {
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
            10 | 11 if matches!(self.version, V2_1 | V2_2) => self.overlay().await,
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

    async fn index(&mut self, column: Field) {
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

    async fn change_statistics(&mut self, seed: u64) {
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
    async fn expected(&self, schema: &Arc<Schema>) -> RecordBatch {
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

struct Queries<'a> {
    random: &'a mut StdRng,
    rows: &'a RecordBatch,
}

impl Queries<'_> {
    /// A column or a struct's field, with its values.
    fn operand(&mut self) -> (Expr, ArrayRef) {
        let index = self.random.random_range(0..self.rows.num_columns());
        let (column, values) = (
            ident(self.rows.schema().field(index).name()),
            self.rows.column(index),
        );
        match values.as_struct_opt() {
            Some(parent) => {
                let name = *["a", "b"].choose(self.random).unwrap();
                (column.field(name), Arc::clone(&parent[name]))
            }
            None => (column, Arc::clone(values)),
        }
    }

    fn ordered_operand(&mut self) -> Expr {
        std::iter::repeat_with(|| self.operand())
            .find(|(_, values)| !values.data_type().is_nested())
            .unwrap()
            .0
    }

    fn value(&mut self, values: &ArrayRef) -> ScalarValue {
        match values.len() {
            0 => ScalarValue::try_from(values.data_type()).unwrap(),
            len => ScalarValue::try_from_array(values, self.random.random_range(0..len)).unwrap(),
        }
    }

    fn filter(&mut self, depth: u32) -> Expr {
        match self.random.random_range(0..if depth == 0 { 1 } else { 9 }) {
            4 | 5 => self.filter(depth - 1).and(self.filter(depth - 1)),
            6 => self.filter(depth - 1).or(self.filter(depth - 1)),
            7 => !self.filter(depth - 1),
            8 => self.filter(depth - 1).is_not_true(),
            _ => self.condition(),
        }
    }

    fn condition(&mut self) -> Expr {
        use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
        let (column, values) = self.operand();
        let (data_type, value) = (values.data_type().clone(), self.value(&values));
        let op = *[
            Eq,
            Eq,
            Eq,
            NotEq,
            Lt,
            LtEq,
            Gt,
            GtEq,
            IsDistinctFrom,
            IsNotDistinctFrom,
        ]
        .choose(self.random)
        .unwrap();
        let text: Vec<_> = value
            .try_as_str()
            .flatten()
            .unwrap_or("ab")
            .chars()
            .collect();
        let text: String = text[..text.len().min(self.random.random_range(0..7))]
            .iter()
            .collect();
        match self.random.random_range(0..14) {
            _ if matches!(data_type, DataType::List(_)) => {
                array_has(column, lit(self.random.random_range(0..60_i64)))
            }
            0 => column.is_null(),
            1 => column.is_not_null(),
            _ if data_type.is_nested() => column.is_null(),
            2 | 3 => {
                let list =
                    (0..*[2, 5, 40].choose(self.random).unwrap()).map(|_| lit(self.value(&values)));
                column.in_list(list.collect(), self.random.random_bool(0.2))
            }
            4 | 5 if value.try_as_str().is_some() => {
                let pattern = [
                    format!("{text}%"),
                    format!("{text}_%b%"),
                    format!("%{text}%"),
                ];
                column.like(lit(pattern.choose(self.random).unwrap().clone()))
            }
            6 if data_type.is_string() => contains(column, lit(text)),
            4 if data_type.is_numeric() => binary_expr(
                column,
                op,
                lit(self.random.random_range(0..40_000) as f64 / 8.0),
            ),
            5 => column.between(lit(value), lit(self.value(&values))),
            // The division fails for the rows that the guard excludes.
            6 => col("id")
                .not_eq(lit(5_i64))
                .and((lit(9000_i64) / (col("id") - lit(5_i64))).gt(lit(1_i64))),
            7 => is_odd(
                *[Volatility::Immutable, Volatility::Volatile]
                    .choose(self.random)
                    .unwrap(),
            ),
            _ => binary_expr(column, op, lit(value)),
        }
    }

    fn query(&mut self) -> Box<dyn Fn(DataFrame) -> Result<DataFrame>> {
        let filter = self.random.random_bool(0.85).then(|| self.filter(2));
        let (a, b, key) = (self.operand().0, self.operand().0, self.ordered_operand());
        let (kind, few) = (
            self.random.random_range(0..8),
            self.random.random_range(1..40),
        );
        let (ascending, nulls_first) = (self.random.random(), self.random.random());
        let join_type = *[JoinType::Inner, JoinType::LeftSemi, JoinType::LeftAnti]
            .choose(self.random)
            .unwrap();
        Box::new(move |table| {
            let (a, b, key) = (a.clone().alias("a"), b.clone().alias("b"), key.clone());
            let filtered = filter
                .iter()
                .try_fold(table.clone(), |frame, filter| frame.filter(filter.clone()))?;
            match kind {
                0 => filtered.aggregate(vec![], vec![count(lit(1)), count(key)]),
                1 => filtered.aggregate(vec![], vec![min(key.clone()), max(key)]),
                2 => {
                    let order = vec![
                        key.sort(ascending, nulls_first),
                        col("id").sort(true, false),
                    ];
                    filtered
                        .sort(order)?
                        .limit(0, Some(few))?
                        .select(vec![col("id"), a])
                }
                3 => filtered
                    .select(vec![key.alias("k")])?
                    .sort(vec![col("k").sort(ascending, nulls_first)])?
                    .limit(3, Some(few)),
                4 => {
                    let build = filtered.filter((col("id") % lit(4999_i64)).lt(lit(2_i64)))?;
                    let build = build.select(vec![key.clone().alias("x"), col("id").alias("i")])?;
                    let probe = table.select(vec![key.alias("y"), col("id")])?;
                    build
                        .join(probe, join_type, &["x"], &["y"], None)?
                        .aggregate(vec![col("i")], vec![count(lit(1))])
                }
                5 => filtered
                    .limit(0, Some(few))?
                    .aggregate(vec![], vec![count(lit(1))]),
                _ => filtered.select(vec![col("id"), a, b]),
            }
        })
    }
}

fn is_odd(volatility: Volatility) -> Expr {
    let body = |args: &[ColumnarValue]| {
        let ids = ColumnarValue::values_to_arrays(args)?.remove(0);
        let odd = arrow::array::BooleanArray::from_unary(
            ids.as_primitive::<arrow::datatypes::Int64Type>(),
            |id| id % 2 == 1,
        );
        Ok(ColumnarValue::Array(Arc::new(odd)))
    };
    create_udf(
        "is_odd",
        vec![DataType::Int64],
        DataType::Boolean,
        volatility,
        Arc::new(body),
    )
    .call(vec![col("id")])
}

/// The rows as bytes, sorted. Unlike text, these tell the NaNs and the zeros apart.
async fn answer(frame: Result<DataFrame>) -> Result<Vec<Vec<u8>>> {
    let batches = frame?.collect().await?;
    let Some(first) = batches.first() else {
        return Ok(Vec::new());
    };
    let all = concat_batches(first.schema_ref(), &batches)?;
    let fields = all
        .columns()
        .iter()
        .map(|array| SortField::new(array.data_type().clone()));
    let rows = RowConverter::new(fields.collect())?.convert_columns(all.columns())?;
    let mut rows: Vec<_> = rows.iter().map(|row| row.data().to_vec()).collect();
    rows.sort();
    Ok(rows)
}

/// Returns how many queries had rows.
async fn check(seed: u64) -> usize {
    let mut case = Case::new(seed).await;
    for step in 0..5 {
        if step == 2 {
            let column = case.some_column();
            case.index(column).await;
        }
        case.change(step).await;
    }
    case.change_statistics(seed).await;
    let mut options = LanceOptions::default();
    options.string_views = case.random.random_bool(0.7);
    options.late_materialization = case.random.random_bool(0.8);
    options.io_buffer_size = *[100_000, 256 << 20].choose(&mut case.random).unwrap();
    let provider = case.stored.provider().await.with_options(options);
    let expected = case.expected(&provider.schema()).await;
    let memory = session();
    let table = MemTable::try_new(expected.schema(), vec![vec![expected.clone()]]).unwrap();
    memory.register_table("t", Arc::new(table)).unwrap();
    let sessions = [session_with(provider.clone()), session_with(provider)];
    sessions[1].install_lance().unwrap();

    let (mut with_rows, mut queries) = (
        0,
        Queries {
            random: &mut case.random,
            rows: &expected,
        },
    );
    for number in 0..QUERIES {
        let query = queries.query();
        let Ok(wanted) = answer(query(memory.table("t").await.unwrap())).await else {
            continue;
        };
        let frame = query(sessions[number % 2].table("t").await.unwrap()).unwrap();
        let context = format!(
            "query {number}\n{}\n{}",
            frame.logical_plan(),
            case.history.join("\n")
        );
        let found = answer(Ok(frame))
            .await
            .unwrap_or_else(|error| panic!("{error}\n{context}"));
        assert!(
            found == wanted,
            "{} rows, not these {}: {context}",
            found.len(),
            wanted.len()
        );
        with_rows += usize::from(!found.is_empty());
    }
    with_rows
}

#[tokio::test(flavor = "multi_thread")]
async fn answers_equal_those_from_memory() {
    let seeds = std::env::var("SEEDS").unwrap_or_else(|_| "0..12".into());
    let (first, end) = seeds.split_once("..").unwrap();
    let (mut asked, mut with_rows) = (0, 0);
    for seed in first.parse().unwrap()..end.parse().unwrap() {
        with_rows += check(seed).await;
        asked += QUERIES;
    }
    assert!(
        with_rows * 2 > asked,
        "only {with_rows} of {asked} queries had rows"
    );
}
