//! The kinds of index that `CREATE INDEX .. USING` names, and the options of each.

use datafusion::common::{plan_datafusion_err, plan_err};
use datafusion::error::Result;
use lance::datatypes::Schema;
use lance::index::vector::VectorIndexParams;
use lance_index::scalar::{InvertedIndexParams, ScalarIndexParams};
use lance_index::vector::bq::RQBuildParams;
use lance_index::vector::hnsw::builder::HnswBuildParams;
use lance_index::vector::ivf::IvfBuildParams;
use lance_index::vector::pq::PQBuildParams;
use lance_index::vector::sq::builder::SQBuildParams;
use lance_index::{IndexParams, IndexType};
use lance_linalg::distance::DistanceType;
use serde_json::{Map, Value};

use crate::options::StatementOptions;
use crate::search;

const KINDS: [(&str, IndexType); 14] = [
    ("BTREE", IndexType::BTree),
    ("BITMAP", IndexType::Bitmap),
    ("ZONEMAP", IndexType::ZoneMap),
    ("BLOOM_FILTER", IndexType::BloomFilter),
    ("LABEL_LIST", IndexType::LabelList),
    ("NGRAM", IndexType::NGram),
    ("INVERTED", IndexType::Inverted),
    ("IVF_FLAT", IndexType::IvfFlat),
    ("IVF_SQ", IndexType::IvfSq),
    ("IVF_PQ", IndexType::IvfPq),
    ("IVF_RQ", IndexType::IvfRq),
    ("IVF_HNSW_FLAT", IndexType::IvfHnswFlat),
    ("IVF_HNSW_SQ", IndexType::IvfHnswSq),
    ("IVF_HNSW_PQ", IndexType::IvfHnswPq),
];

const MAX_ZONE_ROWS: u64 = 1 << 24;

/// Case and underscores are ignored, as Lance has several spellings.
fn find(kind: &str) -> Option<(&'static str, IndexType)> {
    let plain = |name: &str| name.replace('_', "").to_ascii_uppercase();
    let kind = match plain(kind).as_str() {
        "FTS" => "INVERTED".to_owned(),
        "BLOOM" => "BLOOMFILTER".to_owned(),
        other => other.to_owned(),
    };
    KINDS.into_iter().find(|(name, _)| plain(name) == kind)
}

/// How `USING` spells the kind that Lance calls `kind`.
pub(crate) fn sql_name(kind: &str) -> String {
    find(kind).map_or_else(|| kind.to_ascii_uppercase(), |(name, _)| name.to_owned())
}

pub(crate) fn parameters(
    kind: &str,
    schema: &Schema,
    column: &str,
    mut options: StatementOptions,
) -> Result<(IndexType, Box<dyn IndexParams>)> {
    let Some((name, index_type)) = find(kind) else {
        return plan_err!(
            "there is no index kind {kind}; there are {}",
            KINDS.map(|(name, _)| name).join(", ")
        );
    };
    let parameters: Box<dyn IndexParams> = match index_type {
        IndexType::Inverted => Box::new(full_text(&mut options)?),
        vector if vector.is_vector() => {
            Box::new(self::vector(vector, schema, column, &mut options)?)
        }
        scalar => Box::new(self::scalar(scalar, &mut options)?),
    };
    options.finish(&format!("an index of kind {name}"))?;
    Ok((index_type, parameters))
}

/// Lance takes the options of scalar and text indexes as a JSON object.
#[derive(Default)]
struct Json(Map<String, Value>);

impl Json {
    fn set(&mut self, key: &str, value: Option<impl Into<Value>>) {
        self.0
            .extend(value.map(|value| (key.to_owned(), value.into())));
    }
}

fn scalar(kind: IndexType, options: &mut StatementOptions) -> Result<ScalarIndexParams> {
    let mut json = Json::default();
    let zone_option = match kind {
        IndexType::BTree => Some("zone_size"),
        IndexType::ZoneMap => Some("rows_per_zone"),
        IndexType::BloomFilter => Some("number_of_items"),
        _ => None,
    };
    if let Some(key) = zone_option {
        json.set(key, options.number(key, 1..=MAX_ZONE_ROWS)?);
    }
    if kind == IndexType::BloomFilter {
        json.set(
            "probability",
            options.number("probability", 0.000_000_001..=0.5)?,
        );
    }
    let params = (!json.0.is_empty()).then(|| Value::Object(json.0).to_string());
    Ok(ScalarIndexParams {
        params,
        ..ScalarIndexParams::default()
    })
}

fn full_text(options: &mut StatementOptions) -> Result<InvertedIndexParams> {
    let mut json = Json::default();
    let tokenizer = options.text("base_tokenizer");
    // Other tokenizers load a model from the path that their name gives.
    let built_in = ["simple", "whitespace", "raw", "ngram", "icu"];
    if let Some(other) = tokenizer.as_deref().filter(|name| !built_in.contains(name)) {
        return plan_err!(
            "option base_tokenizer must be one of {}, not '{other}'",
            built_in.join(", ")
        );
    }
    json.set("base_tokenizer", tokenizer);
    json.set(
        "language",
        options
            .text("language")
            .map(|language| capitalized(&language)),
    );
    for key in [
        "with_position",
        "lower_case",
        "stem",
        "remove_stop_words",
        "ascii_folding",
        "prefix_only",
    ] {
        json.set(key, options.flag(key)?);
    }
    for key in ["max_token_length", "min_ngram_length", "max_ngram_length"] {
        json.set(key, options.number(key, 1..=u16::MAX)?);
    }
    serde_json::from_value(Value::Object(json.0))
        .map_err(|error| plan_datafusion_err!("bad option for a full-text index: {error}"))
}

fn capitalized(word: &str) -> String {
    let mut letters = word.chars();
    let first = letters.next().into_iter().flat_map(char::to_uppercase);
    first.chain(letters.flat_map(char::to_lowercase)).collect()
}

fn vector(
    kind: IndexType,
    schema: &Schema,
    column: &str,
    options: &mut StatementOptions,
) -> Result<VectorIndexParams> {
    let (element, dimension) = search::vector_shape(schema, column)?;
    let named = [options.text("distance_type"), options.text("metric_type")];
    let distance = match named.into_iter().flatten().next() {
        Some(name) => search::distance_type(&name)?,
        None if element.is_unsigned_integer() => DistanceType::Hamming,
        // Lance indexes a multivector column by no other.
        None if search::is_multivector(schema, column) => DistanceType::Cosine,
        None => DistanceType::L2,
    };
    search::check_distance(column, &element, distance)?;

    let mut ivf = IvfBuildParams {
        num_partitions: options.number("num_partitions", 1..=1 << 20)?,
        target_partition_size: options.number("target_partition_size", 1..=1 << 30)?,
        ..IvfBuildParams::default()
    };
    ivf.max_iters = options
        .number("max_iterations", 1..=10_000)?
        .unwrap_or(ivf.max_iters);
    ivf.sample_rate = options
        .number("sample_rate", 2..=1 << 16)?
        .unwrap_or(ivf.sample_rate);

    let sq = SQBuildParams::default();
    Ok(match kind {
        IndexType::IvfSq => VectorIndexParams::with_ivf_sq_params(distance, ivf, sq),
        IndexType::IvfPq => {
            VectorIndexParams::with_ivf_pq_params(distance, ivf, pq(dimension, options)?)
        }
        IndexType::IvfRq => {
            let mut rq = RQBuildParams::default();
            rq.num_bits = options.number("num_bits", 1..=8)?.unwrap_or(rq.num_bits);
            VectorIndexParams::with_ivf_rq_params(distance, ivf, rq)
        }
        IndexType::IvfHnswFlat => VectorIndexParams::ivf_hnsw(distance, ivf, hnsw(options)?),
        IndexType::IvfHnswSq => {
            VectorIndexParams::with_ivf_hnsw_sq_params(distance, ivf, hnsw(options)?, sq)
        }
        IndexType::IvfHnswPq => VectorIndexParams::with_ivf_hnsw_pq_params(
            distance,
            ivf,
            hnsw(options)?,
            pq(dimension, options)?,
        ),
        _ => VectorIndexParams::with_ivf_flat_params(distance, ivf),
    })
}

fn pq(dimension: usize, options: &mut StatementOptions) -> Result<PQBuildParams> {
    // By default, pieces of 16 numbers, or of as many as the dimension allows.
    let piece = [16, 8, 4, 2]
        .into_iter()
        .find(|piece| dimension.is_multiple_of(*piece))
        .unwrap_or(1);
    let num_sub_vectors = options
        .number("num_sub_vectors", 1..=dimension)?
        .unwrap_or(dimension / piece);
    if !dimension.is_multiple_of(num_sub_vectors) {
        return plan_err!("option num_sub_vectors must divide the dimension, {dimension}");
    }
    let num_bits = options.number("num_bits", 4..=8)?.unwrap_or(8);
    if ![4, 8].contains(&num_bits) {
        return plan_err!("option num_bits must be 4 or 8, not {num_bits}");
    }
    Ok(PQBuildParams {
        num_sub_vectors,
        num_bits,
        ..PQBuildParams::default()
    })
}

fn hnsw(options: &mut StatementOptions) -> Result<HnswBuildParams> {
    let defaults = HnswBuildParams::default();
    Ok(HnswBuildParams {
        m: options.number("m", 2..=1_024)?.unwrap_or(defaults.m),
        ef_construction: options
            .number("ef_construction", 1..=100_000)?
            .unwrap_or(defaults.ef_construction),
        ..defaults
    })
}
