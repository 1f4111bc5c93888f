//! One behaviour suite for every transport, between real processes.
//!
//! `SIDELANE_TEST_GROUPS` lists the groups to run, and `scripts/test` runs them all.
//! A name that starts `row_N` covers that row of the table in `docs/failures.md`.
//!
//! | Group | Needs |
//! | --- | --- |
//! | `shm` (the default) | Nothing |
//! | `tcp` | Nothing but loopback |
//! | `tls` | The same, and the feature `tls` |
//! | `auto` | The same |
//! | `rdma` | `SIDELANE_TEST_IP`, the address of an RDMA device of this host |
//! | `guest` | The same, and a throw-away machine whose settings may be changed |
//! | `removal` | The same, and a run of its own, so that this process never has the device open |
//! | `two_hosts` | A second such machine that runs this program as `agent`, at `SIDELANE_TEST_REMOTE` |

mod auto;
mod budget;
mod bursts;
mod by_hand;
mod calls;
#[cfg(all(feature = "rdma", not(feature = "rdma-dlopen")))]
mod cards;
mod cold;
mod confinement;
mod connecting;
mod counters;
mod deaths;
mod devices;
mod examples;
mod fanout;
mod forks;
mod forwarding;
#[cfg(feature = "tonic")]
mod grpc;
mod handles;
mod harness;
mod host_limits;
mod memory_limits;
mod messages;
mod misbehaving;
mod names;
mod one_sided;
mod overload;
mod redirecting;
mod services;
mod soak;
mod soundness;
mod streaming;
mod streams;
mod tcp;
mod tls;
mod topics;
mod transfers;
mod two_hosts;
#[cfg(all(feature = "tokio", feature = "typed"))]
mod typed;
mod workers;

fn main() {
    harness::main(&[
        messages::tests(),
        bursts::tests(),
        one_sided::tests(),
        transfers::tests(),
        calls::tests(),
        streaming::tests(),
        by_hand::tests(),
        fanout::tests(),
        topics::tests(),
        forwarding::tests(),
        handles::tests(),
        overload::tests(),
        streams::tests(),
        #[cfg(feature = "tokio")]
        streams::on_tokio::tests(),
        #[cfg(feature = "tonic")]
        grpc::tests(),
        #[cfg(all(feature = "tokio", feature = "typed"))]
        typed::tests(),
        counters::tests(),
        examples::tests(),
        services::tests(),
        connecting::tests(),
        redirecting::tests(),
        workers::tests(),
        budget::tests(),
        deaths::tests(),
        misbehaving::tests(),
        host_limits::tests(),
        #[cfg(all(feature = "rdma", not(feature = "rdma-dlopen")))]
        cards::tests(),
        #[cfg(all(feature = "rdma", not(feature = "rdma-dlopen")))]
        cards::economy::tests(),
        devices::tests(),
        cold::tests(),
        confinement::tests(),
        memory_limits::tests(),
        soundness::tests(),
        forks::tests(),
        names::tests(),
        tcp::tests(),
        auto::tests(),
        tls::tests(),
        soak::tests(),
        two_hosts::tests(),
    ]);
}
