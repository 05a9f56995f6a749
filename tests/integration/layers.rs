//! Holds the import order that `docs/architecture.md` gives.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

/// A module may name only the modules of earlier rows.
const LAYERS: &[&[&str]] = &[
    &["error", "forward"],
    &["options"],
    &["table"],
    &["format", "functions"],
    &["stats"],
    &["scan", "group"],
    &["transaction"],
    &["writer"],
    &["physical_plan"],
    &["history", "search"],
    &["maintenance"],
    &["builders", "provider"],
    &["dataframe", "factory"],
    &["corrections"],
    &["dml", "catalog"],
    &["codec"],
    &["cluster"],
    &["files"],
    &["sql"],
    &["session"],
    &["cli"],
];

fn layer(module: &str) -> Option<usize> {
    LAYERS.iter().position(|row| row.contains(&module))
}

fn sources(path: &Path) -> Vec<PathBuf> {
    match std::fs::read_dir(path) {
        Ok(entries) => entries
            .flat_map(|entry| sources(&entry.unwrap().path()))
            .collect(),
        Err(_) => vec![path.to_owned()],
    }
}

fn word(text: &str) -> &str {
    let text = text.trim_start();
    &text[..text
        .find(|c: char| !c.is_alphanumeric() && c != '_')
        .unwrap_or(text.len())]
}

/// The first segment of each path in `a::b` or `{a::b, c::{d, e}}`, at the start of `text`.
fn first_segments(text: &str) -> Vec<&str> {
    if !text.starts_with('{') {
        return vec![word(text)];
    }
    let (mut depth, mut names) = (0, vec![]);
    for (at, c) in text.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (c, depth) {
            (_, 0) => break,
            ('{' | ',', 1) => names.push(word(&text[at + 1..])),
            _ => {}
        }
    }
    names
}

/// What the code of a file, which is `depth` modules below the root, names at the root.
fn names_at_root(source: &str, depth: usize) -> Vec<String> {
    let lines = source.lines().take_while(|line| *line != "mod tests {");
    let code = Vec::from_iter(lines.filter(|line| !line.trim_start().starts_with("//"))).join("\n");
    let roots = ["crate::".to_owned(), "super::".repeat(depth)];
    let paths = roots
        .iter()
        .flat_map(|root| code.match_indices(root.as_str()));
    let names = paths.flat_map(|(at, root)| first_segments(&code[at + root.len()..]));
    names.map(str::to_owned).collect()
}

#[test]
fn a_module_imports_only_from_the_layers_above_it() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let library = std::fs::read_to_string(root.join("lib.rs")).unwrap();
    let mut homes = HashMap::new();
    for export in library.split("\npub use ").skip(1) {
        let (module, items) = export.split_once("::").unwrap();
        homes.extend(first_segments(items).into_iter().map(|item| (item, module)));
    }

    let (mut imports, mut faults) = (0, vec![]);
    for file in sources(&root) {
        let relative = file.strip_prefix(&root).unwrap().with_extension("");
        let mut path: Vec<_> = relative.iter().map(|part| part.to_str().unwrap()).collect();
        path.retain(|part| *part != "mod");
        if ["lib", "bin"].contains(&path[0]) {
            continue;
        }
        let own = layer(path[0]).unwrap_or_else(|| panic!("give {} a layer", path[0]));
        for name in names_at_root(&std::fs::read_to_string(&file).unwrap(), path.len()) {
            let module = homes.get(name.as_str()).copied().unwrap_or(&name);
            if let Some(imported) = layer(module).filter(|_| module != path[0]) {
                imports += 1;
                if imported >= own {
                    faults.push(format!("{} imports {name}", relative.display()));
                }
            }
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
    assert!(imports > 200, "only {imports} imports were found");
}

#[test]
fn every_spelling_of_an_import_is_seen() {
    let source = "use crate::{a::{x, y}, B};\n// crate::no\nfn f() { crate::c::g(); super::super::d::h(); super::z() }";
    assert_eq!(names_at_root(source, 2), ["a", "B", "c", "d"]);
}
