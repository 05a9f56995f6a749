//! TPC-H tables as Arrow batches, from the `tpchgen` generator.

use std::fmt::{Display, Write};
use std::sync::Arc;

use arrow::array::{
    ArrayRef, Date32Array, Decimal128Array, Int32Array, Int64Array, RecordBatch, StringBuilder,
};
use tpchgen::generators::{
    CustomerGenerator, LineItemGenerator, NationGenerator, OrderGenerator, PartGenerator,
    PartSuppGenerator, RegionGenerator, SupplierGenerator,
};

const BATCH_ROWS: usize = 8192;

pub(crate) type Batches = Box<dyn Iterator<Item = RecordBatch> + Send>;

pub(crate) const TABLES: [&str; 8] = [
    "region", "nation", "supplier", "customer", "part", "partsupp", "orders", "lineitem",
];

/// Each column is named after the generator's field, and made by the function beside it.
macro_rules! table {
    ($generator:ty, $scale:expr, $($field:ident: $column:expr),+) => {{
        let mut rows = <$generator>::new($scale, 1, 1).into_iter();
        Box::new(std::iter::from_fn(move || {
            let rows: Vec<_> = rows.by_ref().take(BATCH_ROWS).collect();
            let columns = [$((stringify!($field), $column(rows.iter().map(|row| &row.$field)), false)),+];
            RecordBatch::try_from_iter_with_nullable(columns).ok().filter(|_| !rows.is_empty())
        }))
    }};
}

/// The batches of one of [`TABLES`]; none for any other name.
pub(crate) fn batches(name: &str, scale: f64) -> Batches {
    match name {
        "region" => {
            table!(RegionGenerator, scale, r_regionkey: long, r_name: text, r_comment: text)
        }
        "nation" => {
            table!(NationGenerator, scale, n_nationkey: long, n_name: text, n_regionkey: long, n_comment: text)
        }
        "supplier" => table!(SupplierGenerator, scale,
            s_suppkey: long, s_name: text, s_address: text, s_nationkey: long, s_phone: text,
            s_acctbal: money, s_comment: text),
        "customer" => table!(CustomerGenerator, scale,
            c_custkey: long, c_name: text, c_address: text, c_nationkey: long, c_phone: text,
            c_acctbal: money, c_mktsegment: text, c_comment: text),
        "part" => table!(PartGenerator, scale,
            p_partkey: long, p_name: text, p_mfgr: text, p_brand: text, p_type: text, p_size: int,
            p_container: text, p_retailprice: money, p_comment: text),
        "partsupp" => table!(PartSuppGenerator, scale,
            ps_partkey: long, ps_suppkey: long, ps_availqty: int, ps_supplycost: money,
            ps_comment: text),
        "orders" => table!(OrderGenerator, scale,
            o_orderkey: long, o_custkey: long, o_orderstatus: text, o_totalprice: money,
            o_orderdate: date, o_orderpriority: text, o_clerk: text, o_shippriority: int,
            o_comment: text),
        "lineitem" => table!(LineItemGenerator, scale,
            l_orderkey: long, l_partkey: long, l_suppkey: long, l_linenumber: int,
            l_quantity: quantity, l_extendedprice: money, l_discount: money, l_tax: money,
            l_returnflag: text, l_linestatus: text, l_shipdate: date, l_commitdate: date,
            l_receiptdate: date, l_shipinstruct: text, l_shipmode: text, l_comment: text),
        _ => Box::new(std::iter::empty()),
    }
}

fn long<'a>(values: impl Iterator<Item = &'a i64>) -> ArrayRef {
    Arc::new(Int64Array::from_iter_values(values.copied()))
}

fn int<'a>(values: impl Iterator<Item = &'a i32>) -> ArrayRef {
    Arc::new(Int32Array::from_iter_values(values.copied()))
}

fn date<'a>(values: impl Iterator<Item = &'a tpchgen::dates::TPCHDate>) -> ArrayRef {
    Arc::new(Date32Array::from_iter_values(
        values.map(|date| date.to_unix_epoch()),
    ))
}

fn money<'a>(values: impl Iterator<Item = &'a tpchgen::decimal::TPCHDecimal>) -> ArrayRef {
    hundredths(values.map(|value| value.0))
}

fn quantity<'a>(values: impl Iterator<Item = &'a i64>) -> ArrayRef {
    hundredths(values.map(|value| value * 100))
}

fn hundredths(values: impl Iterator<Item = i64>) -> ArrayRef {
    let values = Decimal128Array::from_iter_values(values.map(i128::from));
    Arc::new(values.with_data_type(arrow::datatypes::DataType::Decimal128(15, 2)))
}

fn text(values: impl Iterator<Item = impl Display>) -> ArrayRef {
    let mut builder = StringBuilder::new();
    for value in values {
        // A builder accepts every write.
        let _ = write!(builder, "{value}");
        builder.append_value("");
    }
    Arc::new(builder.finish())
}
