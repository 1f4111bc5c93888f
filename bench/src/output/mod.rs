//! Results as files: JSON, HdrHistogram's formats, plots and a page.

mod axis;
mod chart;
mod comparison;
mod directory;
mod hdr;
mod markup;
mod origin;
mod page;
mod plots;
mod results;
mod table;

use std::fmt::Display;
use std::path::Path;

pub use comparison::Comparison;
pub use directory::OutDir;
pub use results::Results;

use crate::report::units::plain;

/// A file or directory of results could not be read or written. It names the path and the cause.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FileError(String);

impl FileError {
    fn new(path: &Path, cause: impl Display) -> Self {
        Self(plain(&format!("{}: {cause}", path.display())))
    }
}

/// Results, and the name that tells them from others. Results that stand alone have none.
#[derive(Clone, Copy)]
struct Source<'a> {
    name: &'a str,
    results: &'a Results,
}

/// Joins the parts of a label that are not empty.
fn join(parts: &[&str]) -> String {
    parts.iter().copied().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ")
}
