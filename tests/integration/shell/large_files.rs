//! Text files of several blocks, which are read side by side, load as they do in one piece.

use std::fmt::Write;

use super::*;

/// With these, a file has three blocks.
const ROWS: usize = 5000;
const FILLER_BYTES: usize = 1000;

fn lines(header: &str, row: impl Fn(usize, &str) -> String) -> String {
    let (mut text, filler) = (header.to_owned(), "x".repeat(FILLER_BYTES));
    (0..ROWS).for_each(|id| writeln!(text, "{}", row(id, &filler)).unwrap());
    text
}

/// The types, the rows in their order without the filler, and the notes.
fn load(folder: &Folder, source: &str) -> (String, String) {
    let sql = format!(
        "CREATE OR REPLACE TABLE t AS SELECT * FROM {source}; DESCRIBE t;
         SELECT * EXCEPT (filler), length(filler) FROM t ORDER BY _rowaddr"
    );
    let outcome = folder.run(&["-q", "--format=ndjson", "-c", &sql]);
    assert_eq!(outcome.code, Some(0), "{}", outcome.stderr);
    (outcome.stdout, outcome.stderr)
}

#[test]
fn late_values_decide_the_types_of_a_csv_file() {
    let folder = Folder::new();
    let text = lines("id,price,day,code,late,filler\n", |id, filler| {
        let price = if id == 2500 { "1.5" } else { "7" };
        let day = if id == 4900 {
            "13/02/2024"
        } else {
            "01/02/2024"
        };
        let code = if id == 3000 { "none" } else { "12" };
        let late = if id > 4500 { "true" } else { "" };
        format!("{id},{price},{day},{code},{late},\"{filler}\n{filler:.9},\"\"\"")
    });
    folder.write("f.csv", text);
    let (rows, notes) = load(&folder, "'f.csv'");
    // `ignore_errors` reads a file in one piece.
    let whole = load(&folder, "read_csv('f.csv', ignore_errors => true)");
    assert!((&rows, &notes) == (&whole.0, &whole.1), "{notes}");
    assert!(notes.contains("line 6002 has \"none\""), "{notes}");
    let last = r#"{"id":4999,"price":7.0,"day":"2024-02-01","code":"12","late":true,"#;
    assert!(rows.lines().last().unwrap().starts_with(last));
}

#[test]
fn a_stray_quote_does_not_move_the_rows_of_a_csv_file() {
    let folder = Folder::new();
    // After the first row, a count of quotes takes the inside of each value for its outside.
    let text = lines("id,size,filler\n", |id, filler| {
        let size = if id == 0 { "5\"" } else { "6" };
        format!("{id},{size},\"{filler}\n1,2,3\"")
    });
    folder.write("f.csv", text);
    let found = folder.print("csv", "SELECT count(*) AS n, sum(id) AS s FROM 'f.csv'");
    assert_eq!(found, "n,s\n5000,12497500\n");
}

#[test]
fn an_error_in_a_late_block_names_its_line() {
    let folder = Folder::new();
    let row = |id: usize, filler: &str| match id {
        4000 => format!("many,{filler}"),
        _ => format!("{id},{filler}"),
    };
    folder.write("f.csv", lines("id,filler\n", row));
    let typed = "SELECT sum(id) FROM read_csv('f.csv', types => {id: 'INT'})";
    folder.assert_fails(typed, &["line 4002", "many"]);
    folder.write("f.csv", lines("id,filler\n", row).replace("many", "1,2"));
    folder.assert_fails("SELECT sum(id) FROM 'f.csv'", &["line 4002", "3 of"]);
    let row = |id, filler: &str| format!(r#"{{"id": {id}, "filler": "{filler}"}}"#);
    folder.write("f.jsonl", lines("", row).replace(" 4000,", " NaN,"));
    folder.assert_fails("SELECT sum(id) FROM 'f.jsonl'", &["line 4001", "no NaN"]);
}

#[test]
fn json_lines_load_as_the_same_objects_in_an_array() {
    let folder = Folder::new();
    let text = lines("", |id, filler| {
        let rest = match id {
            2500 => r#""n": 0.5, "tags": [{"b": true}]"#,
            3000 => r#""mixed": "a", "n": 1"#,
            4999 => r#""new": {"deep": [1]}"#,
            _ => r#""n": 1, "mixed": 2, "tags": [{"a": null}]"#,
        };
        format!(r#"{{"id": {id}, "filler": "{filler}", {rest}}}"#)
    });
    folder.write("f.json", &text);
    let (rows, notes) = load(&folder, "'f.json'");
    folder.write(
        "f.json",
        format!("[{}]", text.trim_end().replace('\n', ",\n")),
    );
    let whole = load(&folder, "'f.json'");
    assert!((&rows, &notes) == (&whole.0, &whole.1), "{notes}");
    assert!(notes.contains("line 3001"), "{notes}");
    assert!(
        rows.lines()
            .last()
            .unwrap()
            .contains(r#""new":{"deep":[1]}"#)
    );
}
