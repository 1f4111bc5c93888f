//! Writing results into a directory, with whole files and nothing replaced.

use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;

use super::{Comparison, FileError, Results, Source, hdr, page, plots, results};
use crate::report::units;

const PAGE_NAME: &str = "report.html";
const HISTOGRAM_STEM: &str = "latency";

/// A directory that is ready for one set of results.
#[derive(Debug)]
pub struct OutDir(PathBuf);

impl OutDir {
    /// Creates the directory if need be. Call this before measuring.
    ///
    /// # Errors
    ///
    /// If it cannot be written to, or has a file with a name that results use.
    pub fn prepare(path: impl Into<PathBuf>) -> Result<Self, FileError> {
        let directory = Self(path.into());
        let path = &directory.0;
        let unusable = |cause| FileError::new(path, format!("cannot keep results here: {cause}"));
        if path.exists() && !path.is_dir() {
            return Err(FileError::new(path, "this is a file; name a directory"));
        }
        fs::create_dir_all(path).map_err(unusable)?;
        let names = fs::read_dir(path).map_err(unusable)?.flatten().map(|entry| entry.file_name());
        if let Some(name) = names.filter(|name| name.to_str().is_some_and(is_ours)).max() {
            let advice = "is there already; name another directory, or move the old results away";
            return Err(FileError::new(path, format!("{} {advice}", name.display())));
        }
        // Not empty, so that a full disk shows now.
        directory.stage(b"\n").map_err(unusable)?;
        Ok(directory)
    }

    /// Writes the JSON, the percentile files and interval logs, the plots and the page. Returns the
    /// page's path.
    ///
    /// # Errors
    ///
    /// For the first file that cannot be written. Those before it stay.
    pub fn write(self, results: &Results) -> Result<PathBuf, FileError> {
        // First, since the plots can be drawn again from it.
        self.create(results::FILE_NAME, results.to_file().as_bytes())?;
        for (at, run) in results.runs.iter().enumerate().filter(|(_, run)| run.times().is_some()) {
            let stem = if results.only_run().is_some() {
                HISTOGRAM_STEM.to_owned()
            } else {
                let rate = run.rate.map(|rate| format!("-at-{}", rate.asked_per_s as f32));
                let size = units::size(run.size).replace(' ', "");
                format!("{HISTOGRAM_STEM}-{:03}-{size}{}", at + 1, rate.unwrap_or_default())
            };
            self.create(&format!("{stem}.hgrm"), hdr::percentile_file(run).as_bytes())?;
            self.create(&format!("{stem}.hlog"), &hdr::interval_log(run, &results.origin.command))?;
        }
        self.write_page(&[Source { name: "", results }])
    }

    /// Writes the overlaid plots and their page, and returns the page's path.
    ///
    /// # Errors
    ///
    /// As [`write`](Self::write).
    pub fn write_comparison(self, comparison: &Comparison) -> Result<PathBuf, FileError> {
        self.write_page(&comparison.sources())
    }

    fn write_page(&self, sources: &[Source<'_>]) -> Result<PathBuf, FileError> {
        let plots = plots::draw(sources);
        for (name, svg) in &plots {
            self.create(name, svg.as_bytes())?;
        }
        self.create(PAGE_NAME, page::page(sources, &plots).as_bytes())
    }

    fn create(&self, name: &str, contents: &[u8]) -> Result<PathBuf, FileError> {
        let path = self.0.join(name);
        let written = self.stage(contents).and_then(|file| Ok(file.persist_noclobber(&path)?));
        written.map_err(|cause| FileError::new(&path, format!("cannot write it: {cause}")))?;
        Ok(path)
    }

    /// A hidden file with these contents, which is removed on drop.
    fn stage(&self, contents: &[u8]) -> io::Result<NamedTempFile> {
        let mut builder = tempfile::Builder::new();
        // As for any other file, the umask decides.
        let mut file = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(&self.0)?;
        file.as_file_mut().write_all(contents)?;
        file.as_file().sync_data()?;
        Ok(file)
    }
}

fn is_ours(name: &str) -> bool {
    let extension = Path::new(name).extension().unwrap_or_default();
    [results::FILE_NAME, PAGE_NAME].contains(&name)
        || plots::PLOTS.iter().any(|(plot, _)| *plot == name)
        || (name.starts_with(HISTOGRAM_STEM) && (extension == "hgrm" || extension == "hlog"))
}
