//! Kept results, side by side.

use std::fmt;
use std::path::Path;

use super::table::Table;
use super::{FileError, Results, Source};

/// Several kept results. It displays as a table, and an [`OutDir`](crate::OutDir) takes its page.
#[derive(Clone, Debug)]
pub struct Comparison(Vec<(String, Results)>);

impl Comparison {
    /// Reads each path: a directory of results, its JSON file, or what `--json` printed.
    ///
    /// # Errors
    ///
    /// For the first that is missing, damaged or of a newer format.
    pub fn load(paths: &[impl AsRef<Path>]) -> Result<Self, FileError> {
        let paths: Vec<&Path> = paths.iter().map(AsRef::as_ref).collect();
        let load = |path: &&Path| {
            // The last part is name enough, unless another path has it too.
            let namesakes = paths.iter().filter(|other| other.file_name() == path.file_name());
            let name = path.file_name().filter(|_| namesakes.count() == 1);
            Ok((
                name.unwrap_or(path.as_os_str()).to_string_lossy().into_owned(),
                Results::load(path)?,
            ))
        };
        paths.iter().map(load).collect::<Result<_, _>>().map(Self)
    }

    pub(super) fn sources(&self) -> Vec<Source<'_>> {
        self.0.iter().map(|(name, results)| Source { name, results }).collect()
    }
}

impl fmt::Display for Comparison {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Table::of_runs(&self.sources()).fmt(f)
    }
}
