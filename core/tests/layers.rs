//! The modules of the library form layers, and only a few know one transport from another.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use regex::Regex;

/// From the top, as `docs/architecture.md` draws them. A module uses only those that follow it.
const LAYERS: [&str; 20] = [
    "misuse",
    "fuzzing",
    "doctor",
    "testing",
    "typed",
    "handle",
    "stream",
    "raw",
    "runtime",
    "endpoint",
    "topics",
    "calls",
    "connection",
    "control",
    "transport",
    "stats",
    "memory",
    "wire",
    "config",
    "base",
];
const MAY_NAME_TRANSPORTS: [&str; 4] = ["transport", "stream", "raw", "doctor"];
const TRANSPORTS: [&str; 3] = ["shm", "tcp", "verbs"];

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("src")
}

/// Each file's path and its code, less comments and imports that only the docs need.
fn sources(directory: &Path) -> Vec<(PathBuf, String)> {
    let unused = Regex::new(r"(?m)^\s*//.*$|#\[cfg\(doc\)\]\s*use [^;]*;").unwrap();
    let read = |path: PathBuf| match path.is_dir() {
        true => sources(&path),
        false => {
            let code = unused.replace_all(&fs::read_to_string(&path).unwrap(), "").into_owned();
            vec![(path.strip_prefix(root()).unwrap().to_owned(), code)]
        }
    };
    fs::read_dir(directory).unwrap().flat_map(|entry| read(entry.unwrap().path())).collect()
}

fn module_of(path: &Path) -> &str {
    path.iter().next().unwrap().to_str().unwrap().trim_end_matches(".rs")
}

/// The module that each name at the crate's root comes from.
fn exports() -> BTreeMap<String, String> {
    let (code, name) =
        (fs::read_to_string(root().join("lib.rs")).unwrap(), Regex::new(r"\w+").unwrap());
    let mut exports = BTreeMap::from(LAYERS.map(|module| (module.to_owned(), module.to_owned())));
    for export in Regex::new(r"pub use (\w+)::([^;]*);").unwrap().captures_iter(&code) {
        for name in name.find_iter(&export[2]).filter(|_| LAYERS.contains(&&export[1])) {
            exports.insert(name.as_str().to_owned(), export[1].to_owned());
        }
    }
    exports
}

/// The first name of each path from the crate's root, however the file gets there.
fn names_used(path: &Path, code: &str) -> BTreeSet<String> {
    let depth = path.iter().count() - usize::from(path.ends_with("mod.rs"));
    // A file's own tests are one level further down.
    let (code, tests) = code.split_once("mod tests {").unwrap_or((code, ""));
    let first_names = Regex::new(r"(?:^|[{,])\s*(\w+)").unwrap();
    let mut names = BTreeSet::new();
    for (code, depth) in [(code, depth), (tests, depth + 1)] {
        let paths =
            Regex::new(&format!(r"(?:crate::|(?:super::){{{depth}}})(\{{[^;]*|\w+)")).unwrap();
        for found in paths.captures_iter(code) {
            names.extend(first_names.captures_iter(&found[1]).map(|name| name[1].to_owned()));
        }
    }
    names
}

#[test]
fn each_module_uses_only_the_layers_below_it() {
    let (exports, mut edges) = (exports(), 0);
    let rank = |module: &str| {
        LAYERS
            .iter()
            .position(|layer| *layer == module)
            .unwrap_or_else(|| panic!("give {module} a layer"))
    };
    for (path, code) in sources(&root()).iter().filter(|(path, _)| module_of(path) != "lib") {
        for name in names_used(path, code) {
            let Some(module) = exports.get(&name) else { continue };
            assert!(
                rank(module) >= rank(module_of(path)),
                "{path:?} uses {name}, of the layer {module}"
            );
            edges += 1;
        }
    }
    assert!(edges > 500, "only {edges} uses were found, so the search is broken");
}

#[test]
fn at_most_ten_lines_elsewhere_name_a_transport() {
    let names = TRANSPORTS.join("|");
    // A type is still one transport's own if the contract passes it on.
    let contract = fs::read_to_string(root().join("transport/mod.rs")).unwrap();
    let passing_on = Regex::new(&format!(r"\) use (?:{names})::\{{?([^;}}]*)")).unwrap();
    let passed_on = String::from_iter(
        passing_on
            .captures_iter(&contract)
            .map(|found| format!("|{}", found[1].replace(", ", "|"))),
    );
    let naming =
        format!(r"\b({names})::|cfg.*\bverbs\b|\b(AnyLink::\w+{passed_on})\b|ollers\.({names})");
    let naming = Regex::new(&naming).unwrap();
    let mut lines = Vec::new();
    for (path, code) in sources(&root()) {
        if !MAY_NAME_TRANSPORTS.contains(&module_of(&path)) {
            let found = code.lines().filter(|line| naming.is_match(line));
            lines.extend(found.map(|line| format!("{}: {}", path.display(), line.trim())));
        }
    }
    assert!(lines.len() <= 10, "{lines:#?}");
}

#[test]
fn no_transport_knows_of_another() {
    for ours in TRANSPORTS {
        for (path, code) in sources(&root().join("transport").join(ours)) {
            for theirs in TRANSPORTS.iter().filter(|theirs| **theirs != ours) {
                assert!(!code.contains(&format!("{theirs}::")), "{path:?} uses {theirs}");
            }
        }
    }
}
