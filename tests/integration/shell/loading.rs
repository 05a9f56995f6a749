//! Files as people save them.

use std::io::Write;

use super::Folder;

const CLEAN: &str = "\
name,zip,amount,qty,day,note
Zoë,01234,1234.5,12000,2024-03-04,\"two
lines\"
José,20095,-17.25,,2024-12-25,
";
const CLEAN_ROWS: &str = r#"{"name":"Zoë","zip":"01234","amount":1234.5,"qty":12000,"day":"2024-03-04","note":"two\nlines"}
{"name":"José","zip":"20095","amount":-17.25,"qty":null,"day":"2024-12-25","note":null}
"#;

fn changed(text: &str, changes: &[(&str, &str)]) -> Vec<u8> {
    let change = |text: String, (from, to): &(&str, &str)| {
        assert!(text.contains(from), "{from}");
        text.replace(from, to)
    };
    changes.iter().fold(text.to_owned(), change).into_bytes()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn every_way_of_saving_gives_the_same_table() {
    let with = |changes: &[(&str, &str)]| changed(CLEAN, changes);
    let dates = |first, second| with(&[("2024-03-04", first), ("2024-12-25", second)]);
    let marked = format!("\u{feff}{CLEAN}");
    let files = [
        ("clean.csv", with(&[])),
        ("UPPER.CSV", with(&[])),
        ("bom.csv", marked.clone().into_bytes()),
        ("crlf.csv", with(&[("\n", "\r\n"), ("two\r", "two")])),
        ("cr.csv", with(&[("\n", "\r"), ("two\r", "two\n")])),
        ("semicolons.csv", with(&[(",", ";"), (".", ",")])),
        (
            "grouped.csv",
            with(&[(",", ";"), (".", ","), ("1234,5;12000", "1.234,5;12.000")]),
        ),
        (
            "thousands.csv",
            with(&[("1234.5,12000", "\"1,234.5\",\"12,000\"")]),
        ),
        ("accounts.csv", with(&[("-17.25", "(17.25)")])),
        ("tabs.csv", with(&[(",", "\t")])),
        ("sep.csv", with(&[(",", "^"), ("name", "sep=^\nname")])),
        (
            "latin.csv",
            encoding_rs::WINDOWS_1252.encode(CLEAN).0.to_vec(),
        ),
        (
            "utf16.txt",
            marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        ),
        (
            "utf16be.csv",
            CLEAN.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        ),
        ("title.csv", with(&[("name", "Sales, 2024\n\nname")])),
        (
            "padded_title.csv",
            with(&[("name", "Sales,,,,,\n,,,,,\nname")]),
        ),
        ("empty_rows.csv", with(&[("José", "\n,,,,,\n \nJosé")])),
        (
            "trailing.csv",
            with(&[("note\n", "note,\n"), ("\"\n", "\",\n"), (",\nJ", ",,\nJ")]),
        ),
        ("na.csv", with(&[(",,2024-12-25,", ",NA,2024-12-25,NA")])),
        ("dmy.csv", dates("04/03/2024", "25/12/2024")),
        ("mdy.csv", dates("3/4/24", "12/25/24")),
        ("dots.csv", dates("4.3.2024", "25.12.2024")),
        ("names.csv", dates("04-Mar-2024", "\"December 25th, 2024\"")),
        ("packed.csv.gz", gzip(CLEAN)),
        ("lines.jsonl", CLEAN_ROWS.into()),
        ("lines.ndjson.gz", gzip(CLEAN_ROWS)),
        (
            "array.json",
            format!("\u{feff}[\n{}]", CLEAN_ROWS.replacen('\n', ",\n", 1)).into(),
        ),
    ];
    let folder = Folder::new();
    let types = "SELECT arrow_typeof(day) AS t FROM t LIMIT 1";
    for (name, content) in files {
        folder.write(name, content);
        let sql = format!("CREATE OR REPLACE TABLE t AS SELECT * FROM '{name}'; SELECT * FROM t");
        let day = if name.contains("json") {
            "Utf8View"
        } else {
            "Date32"
        };
        let expected = format!("{CLEAN_ROWS}{{\"t\":\"{day}\"}}\n");
        assert_eq!(
            folder.print("ndjson", &format!("{sql}; {types}")),
            expected,
            "{name}"
        );
    }
}

#[test]
fn values_that_only_look_like_numbers_or_dates_stay_text() {
    let folder = Folder::new();
    let header = "phone,big,code,version,ip,spaced,country";
    let rows = "+4930123456,12345678901234567890,12E5,1.2.10,192.168.100.200,612 345 678,NA\n\
                +4930654321,1,34E2,1.3.11,192.168.100.201,699 000 111,US\n";
    folder.write("f.csv", format!("{header}\n{rows}"));
    assert_eq!(
        folder.print("csv", "SELECT * FROM 'f.csv'"),
        format!("{header}\n{rows}")
    );
}

#[test]
fn a_value_far_down_the_file_decides_its_column() {
    let folder = Folder::new();
    let rows: String = (0..30_000)
        .map(|n| format!("{n},{n},01/02/2024\n"))
        .collect();
    folder.write("f.csv", format!("a,b,c\n{rows}oops,0.5,01/31/2024\n"));
    let sql = "SELECT max(a) a, sum(b) b, min(c) c FROM 'f.csv'";
    let outcome = folder.run(&["-q", "--format=ndjson", "-c", sql]);
    assert_eq!(
        outcome.stdout,
        "{\"a\":\"oops\",\"b\":449985000.5,\"c\":\"2024-01-02\"}\n"
    );
    let note = "Note: f.csv: column \"a\" is text, because line 30002 has \"oops\"\n";
    assert_eq!(outcome.stderr, note);
}

#[test]
fn timestamps_keep_their_zone_and_precision() {
    let folder = Folder::new();
    let rows = "2024-03-04T10:00:00+02:00,12/25/2024 1:05 PM,2024-03-04 00:00:00.123456789";
    folder.write("f.csv", format!("a,b,c\n{rows}\n"));
    let expected = "2024-03-04T08:00:00Z,2024-12-25T13:05:00,2024-03-04T00:00:00.123456789";
    assert_eq!(
        folder.print("csv", "SELECT * FROM 'f.csv'"),
        format!("a,b,c\n{expected}\n")
    );
}

#[test]
fn an_ambiguous_file_names_the_option_that_settles_it() {
    for (content, cause, option, settled) in [
        (
            "d\n03/04/2024\n",
            "line 2: \"03/04/2024\"",
            "date_order => 'dmy'",
            "d\n2024-04-03\n",
        ),
        (
            "a;b\nx;1.234\n",
            "line 2: \"1.234\"",
            "decimal => ','",
            "a,b\nx,1234\n",
        ),
        (
            "1,x\n2,y\n",
            "looks like data",
            "header => false",
            "column_1,column_2\n1,x\n2,y\n",
        ),
        (
            "a,b\r\n1,2\r\n\r\n3\r\n",
            "line 4",
            "null_padding => true",
            "a,b\n1,2\n3,\n",
        ),
        (
            "a,b\n1,\"x\n2,y\n",
            "line 2: a quote",
            "quoted => false",
            "a,b\n1,\"\"\"x\"\n2,y\n",
        ),
    ] {
        let folder = Folder::new();
        folder.write("f.csv", content);
        folder.assert_fails("CREATE TABLE t AS SELECT * FROM 'f.csv'", &[cause, option]);
        assert!(!folder.path().join("t.lance").exists());
        let sql = format!("SELECT * FROM read_csv('f.csv', {option})");
        assert_eq!(folder.print("csv", &sql), settled);
    }
}

#[test]
fn options_override_each_guess() {
    let folder = Folder::new();
    folder.write("f.dat", b"x:y\na:b:c\n\xe0:1:NA\n?:2:NULL\n");
    let options = "delimiter => ':', skip => 1, encoding => 'windows-1251', nulls => ['?']";
    let sql = format!("SELECT * FROM read_csv('f.dat', {options}, text_columns = 'b') LIMIT 2");
    let rows = "{\"a\":\"а\",\"b\":\"1\",\"c\":\"NA\"}\n{\"a\":null,\"b\":\"2\",\"c\":\"NULL\"}\n";
    assert_eq!(folder.print("ndjson", &sql), rows);
    folder.assert_fails(
        "SELECT * FROM read_csv('f.dat', colour => 1)",
        &["no option colour"],
    );
    folder.assert_fails("SELECT * FROM 'f.dat'", &["read_csv('f.dat')"]);
}

#[test]
fn odd_headers_and_single_columns_lose_no_row() {
    for (content, expected) in [
        (",a,a\n0,1,2\n", "column_1,a,a_2\n0,1,2\n"),
        ("price\n1,5\n2,25\n", "price\n1.5\n2.25\n"),
        ("a, b\n1, x\n", "a,b\n1,x\n"),
        (
            "a,b\n1,\"say \\\"hi\\\" now\"\n",
            "a,b\n1,\"say \"\"hi\"\" now\"\n",
        ),
        (
            "Title\ncountry,2019,2020\nFR,1,2\n",
            "country,2019,2020\nFR,1,2\n",
        ),
        ("a,b\n", "a,b\n"),
    ] {
        let folder = Folder::new();
        folder.write("f.csv", content);
        assert_eq!(folder.print("csv", "SELECT * FROM 'f.csv'"), expected);
    }
}

#[test]
fn names_that_a_table_cannot_have_are_normalized_on_request() {
    let folder = Folder::new();
    folder.write("f.csv", "Sepal.Length,Price (net),price_net,%\n1,2,3,4\n");
    let option = "read_csv('f.csv', normalize_names => true)";
    folder.assert_fails("CREATE TABLE t AS SELECT * FROM 'f.csv'", &[option]);
    let sql = format!("CREATE TABLE t AS SELECT * FROM {option}; SELECT * FROM t");
    let expected = "sepal_length,price_net,price_net_2,column_4\n1,2,3,4\n";
    assert_eq!(folder.print("csv", &sql), expected);
}

#[test]
fn a_file_with_too_many_columns_is_refused() {
    let folder = Folder::new();
    let names = || (0..=10_000).map(|column| format!("\"c{column}\""));
    folder.write("f.csv", names().collect::<Vec<_>>().join(","));
    let fields: Vec<_> = names().map(|name| name + ":1").collect();
    folder.write("f.json", format!("{{\"a\":{{{}}}}}", fields.join(",")));
    for name in ["f.csv", "f.json"] {
        folder.assert_fails(&format!("SELECT * FROM '{name}'"), &["the limit is 10000"]);
    }
}

#[test]
fn a_pattern_reads_several_files_as_one_table() {
    let folder = Folder::new();
    folder.write("1.csv", "a,b\n1,x\n");
    folder.write("2.csv", "a;b\n2.5;y\n");
    assert_eq!(
        folder.print("csv", "SELECT * FROM '*.csv'"),
        "a,b\n1.0,x\n2.5,y\n"
    );
    folder.write("3.csv", "b,c,a\nz,true,3\n");
    assert_eq!(
        folder.print("csv", "SELECT * FROM '*.csv'"),
        "a,b,c\n1.0,x,\n2.5,y,\n3.0,z,true\n"
    );
}

#[test]
fn json_keeps_large_and_mixed_values() {
    let folder = Folder::new();
    folder.write(
        "f.json",
        r#"[{"z":1,"n":18446744073709551615,"s":"],"},{"z":"a","o":{"k":[1]}}]"#,
    );
    let expected = r#"{"z":"1","n":"18446744073709551615","s":"],","o":null}
{"z":"a","n":null,"s":null,"o":{"k":[1]}}
"#;
    assert_eq!(folder.print("ndjson", "SELECT * FROM 'f.json'"), expected);
}

#[test]
fn damaged_files_are_refused_by_name() {
    let packed = gzip(CLEAN);
    let files: [(&str, &[u8], &str); 9] = [
        ("empty.csv", b"", "no rows"),
        ("wide.csv", b"a,b\n1,2\n1,2\n1,2,3\n", "line 4"),
        ("cut.csv.gz", &packed[..packed.len() - 12], "cut.csv.gz"),
        ("mixed.csv", b"a\n\xc3\xa9\n\xe9\n", "line 3 is not UTF-8"),
        ("book.csv", b"PK\x03\x04", "workbook"),
        ("nan.json", b"{\"a\":NaN}", "column 6; JSON has no NaN"),
        ("cut.json", b"[{\"a\":1},", "ends inside its array"),
        (
            "shapes.json",
            b"{\"a\":{\"b\":1}} {\"a\":{\"b\":[1]}}",
            "\"a\".\"b\"",
        ),
        ("bad.parquet", b"not a Parquet file", "bad.parquet"),
    ];
    let folder = Folder::new();
    for (name, content, cause) in files {
        folder.write(name, content);
        folder.assert_fails(&format!("SELECT * FROM '{name}'"), &[name, cause]);
    }
    folder.assert_fails(
        "SELECT * FROM 'missing.csv'",
        &["there is no file missing.csv"],
    );
}
