//! Settings.

use std::ffi::{OsStr, c_char, c_int};
use std::os::unix::ffi::OsStrExt;

use sidelane::ConfigBuilder;

use crate::arguments::{Out, Text, give_text, required};
use crate::failure::{Result, free, guard};

/// Unchecked as a whole, since some keys are valid only once another has been set too.
pub struct Config(ConfigBuilder);

impl Config {
    fn boxed(checked: sidelane::Config) -> Box<Self> {
        Box::new(Self(checked.to_builder()))
    }

    /// With none, the defaults.
    pub fn build(config: Option<&Self>) -> Result<sidelane::Config> {
        Ok(config.map(|config| config.0.clone()).unwrap_or_default().build()?)
    }
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_config_new(config: Out<Box<Config>>) -> c_int {
    guard(|| config.fill("config", || Ok(Box::new(Config(ConfigBuilder::default())))))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_config_from_env(config: Out<Box<Config>>) -> c_int {
    guard(|| config.fill("config", || Ok(Config::boxed(sidelane::Config::from_env()?))))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_config_load(path: Text, table: Text, config: Out<Box<Config>>) -> c_int {
    guard(|| {
        let path = OsStr::from_bytes(required(path.optional(), "path")?.to_bytes());
        let table = if table.optional().is_some() { table.get("table")? } else { "" };
        config.fill("config", || Ok(Config::boxed(sidelane::Config::load_table(path, table)?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_config_parse(toml: Text, config: Out<Box<Config>>) -> c_int {
    guard(|| config.fill("config", || Ok(Config::boxed(toml.get("toml")?.parse()?))))
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_config_set(config: Option<&mut Config>, key: Text, value: Text) -> c_int {
    guard(|| {
        let Config(builder) = required(config, "config")?;
        *builder = builder.clone().try_set(key.get("key")?, value.get("value")?)?;
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_config_to_toml(config: Option<&Config>, toml: Out<*mut c_char>) -> c_int {
    guard(|| {
        let checked = Config::build(Some(required(config, "config")?))?;
        toml.fill("toml", || give_text(checked.to_toml()))
    })
}

#[unsafe(no_mangle)]
extern "C" fn sidelane_config_free(config: Option<Box<Config>>) {
    free(config);
}
