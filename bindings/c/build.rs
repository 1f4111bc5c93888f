//! Gives the shared library the name that it is installed under.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    // The control thread may still be running its code after a `dlclose`.
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libsidelane.so.0,-z,nodelete");
}
