//! Sets `cfg(verbs)` when either RDMA binding is enabled.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(verbs, fuzzing)");
    if cfg!(any(feature = "rdma", feature = "rdma-dlopen")) {
        println!("cargo::rustc-cfg=verbs");
    }
}
