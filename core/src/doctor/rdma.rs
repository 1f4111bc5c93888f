//! Cards, their ports, and what using them takes.

use std::net::IpAddr;
use std::path::{Path, PathBuf};

use rustix::fs::Access;

use super::host::{self, mib};
use super::{Findings, Severity, cores, trial};
use crate::Config;
use crate::config::Settings;
use crate::runtime::placement::Placement;

pub(super) const CARDS: &str = "/sys/class/infiniband";
const CAP_IPC_LOCK: u64 = 1 << 14;
/// The Ethernet MTU that lets RoCE use its largest packet, 4,096 bytes.
const BEST_ROCE_MTU: usize = 4200;

pub(super) fn examine(findings: &mut Findings, config: &Config, workers: &[Placement]) {
    // Addresses are not part of the configuration, so only a source says that RDMA is needed.
    let source = config.settings.rdma_source;
    let (severity, cards) = (Severity::error_if(source.is_some()), host::entries(CARDS));
    let mut ports = Vec::new();
    for card in &cards {
        let (name, Identity { driver, firmware }) = (host::name(card), Identity::of(card));
        findings.fine("device", format_args!("{name} has driver {driver}, firmware {firmware}"));
        if driver == "efa" {
            let detail = format_args!("{name} is an EFA, which has no reliable connections");
            findings.warn("rdma", detail, "use an InfiniBand, RoCE or iWARP card");
            continue;
        }
        ports.extend(
            host::entries(card.join("ports")).iter().map(|port| examine_port(findings, card, port)),
        );
        examine_distance(findings, card, workers);
    }
    if let Some(source) = source
        && !ports.iter().any(|addresses| addresses.contains(&source))
    {
        findings.add(
            severity,
            "rdma",
            format_args!("no active RDMA port has rdma.source, {source}"),
            "set it to an address that `rdma link` and `ip address` show together",
        );
    }
    if cards.is_empty() {
        return findings
            .fine("rdma", "this machine has no RDMA device, so use shm:// and tcp:// addresses");
    }
    let refusal =
        |node: &String| rustix::fs::access(node, Access::READ_OK | Access::WRITE_OK).err();
    let verbs = host::entries("/sys/class/infiniband_verbs")
        .iter()
        .map(|node| host::name(node))
        .collect::<Vec<_>>();
    let names = verbs
        .iter()
        .map(String::as_str)
        .filter(|name| name.starts_with("uverbs"))
        .chain(["rdma_cm"]);
    let nodes: Vec<String> = names.map(|name| format!("/dev/infiniband/{name}")).collect();
    let checked = findings.0.len();
    match nodes.iter().find_map(|node| Some((node, refusal(node)?))) {
        Some((node, cause)) => findings.add(
            severity,
            "device nodes",
            format_args!("{node} cannot be opened: {cause}"),
            "sudo modprobe rdma_ucm; docker run --device /dev/infiniband",
        ),
        None => examine_libraries(findings, severity),
    }
    examine_memlock(findings, severity, workers);
    let (earlier, own) = findings.0.split_at(checked);
    // Otherwise it would fail for a reason that has been given.
    if earlier.iter().all(|found| found.severity < Severity::Error)
        && own.iter().all(|found| found.severity == Severity::Fine)
    {
        let addresses = ports.iter().filter_map(|addresses| addresses.first().copied());
        for ip in source.map_or_else(|| addresses.collect(), |source| vec![source]) {
            match trial::connect_to_self(config, ip) {
                Ok(()) => findings
                    .fine("connection", format_args!("{ip} registers a pool and reaches itself")),
                Err(error) => findings.add(
                    severity,
                    "connection",
                    format_args!("{ip} cannot reach itself: {error}"),
                    format_args!(
                        "see whether rdma-core can: rping -s -a {ip} & rping -c -a {ip} -C 1"
                    ),
                ),
            }
        }
    }
}

pub(super) struct Identity {
    pub(super) driver: String,
    pub(super) firmware: String,
}

impl Identity {
    pub(super) fn of(card: &Path) -> Self {
        // A software device has no driver of its own in sysfs, and at most its interface's.
        let driver = match host::text(card.join("node_desc")).as_str() {
            "rxe" => "rxe".to_owned(),
            "Software iWARP stack" => "siw".to_owned(),
            _ => card
                .join("device/driver")
                .read_link()
                .map_or("unknown".to_owned(), |link| host::name(&link)),
        };
        let firmware = Some(host::text(card.join("fw_ver"))).filter(|version| !version.is_empty());
        Self { driver, firmware: firmware.unwrap_or_else(|| "none".to_owned()) }
    }
}

pub(super) fn kind_of(card: &Path, port: &Path) -> &'static str {
    if host::text(card.join("node_type")).ends_with("RNIC") {
        "iWARP"
    } else if host::text(port.join("link_layer")) == "Ethernet" {
        "RoCE"
    } else {
        "InfiniBand"
    }
}

fn examine_libraries(findings: &mut Findings, severity: Severity) {
    #[cfg(verbs)]
    match crate::transport::verbs::check_for_device() {
        Ok(()) => findings.fine("device nodes", "the devices open"),
        Err(error) => findings.add(
            severity,
            "rdma",
            error,
            "sudo apt-get install librdmacm1 ibverbs-providers",
        ),
    }
    #[cfg(not(verbs))]
    findings.add(severity, "rdma", "this build has no RDMA", "cargo build --features rdma");
}

/// The network interfaces through which the connection manager finds the port.
fn interfaces_of(card: &Path, port: &Path, is_ethernet: bool) -> Vec<String> {
    let mut names: Vec<_> = match is_ethernet {
        true => host::entries(port.join("gid_attrs/ndevs")).iter().map(host::text).collect(),
        false => {
            let number = host::name(port).parse::<usize>().ok();
            let is_of_port =
                |net: &PathBuf| host::number(net.join("dev_port")).map(|at| at + 1) == number;
            host::entries(card.join("device/net"))
                .into_iter()
                .filter(is_of_port)
                .map(|net| host::name(&net))
                .collect()
        }
    };
    names.retain(|name| !name.is_empty());
    names
}

/// Returns its IP addresses, if it is active.
fn examine_port(findings: &mut Findings, card: &Path, port: &Path) -> Vec<IpAddr> {
    let name = format!("{} port {}", host::name(card), host::name(port));
    let (state, layer) = (host::text(port.join("state")), host::text(port.join("link_layer")));
    let is_ethernet = layer == "Ethernet";
    let interfaces = interfaces_of(card, port, is_ethernet);
    let interface = interfaces.first().map_or("INTERFACE", String::as_str);
    let all = if_addrs::get_if_addrs().unwrap_or_default();
    let own = all.iter().filter(|found| interfaces.contains(&found.name) && !found.is_link_local());
    let mut addresses: Vec<IpAddr> = own.map(if_addrs::Interface::ip).collect();
    if !state.ends_with("ACTIVE") {
        let remedy = if is_ethernet {
            format!("sudo ip link set {interface} up")
        } else {
            "sudo systemctl start opensm".to_owned()
        };
        findings.warn(
            "rdma",
            format_args!("{name} is not active ({state})"),
            format_args!("check the cable; {remedy}"),
        );
        addresses.clear();
    } else if !is_ethernet && interfaces.is_empty() {
        let detail =
            format_args!("{name} has no IPoIB interface, by which connections find their peer");
        findings.warn("rdma", detail, "sudo modprobe ib_ipoib");
    } else if addresses.is_empty() {
        findings.warn(
            "rdma",
            format_args!("{name} has no IP address"),
            format_args!("sudo ip address add ADDRESS/PREFIX dev {interface}"),
        );
    } else {
        findings.fine(
            "rdma",
            format_args!(
                "{name} is active: {layer}, {}, addresses {addresses:?}",
                host::text(port.join("rate"))
            ),
        );
    }
    match host::number(format!("/sys/class/net/{interface}/mtu")) {
        Some(mtu) if mtu < BEST_ROCE_MTU && kind_of(card, port) == "RoCE" => findings.warn(
            "mtu",
            format_args!("{interface} has MTU {mtu}, too small for RoCE's 4,096-byte packets"),
            format_args!(
                "sudo ip link set {interface} mtu {BEST_ROCE_MTU}, on every host and switch"
            ),
        ),
        Some(mtu) => findings.fine("mtu", format_args!("{interface} has MTU {mtu}")),
        None => {}
    }
    addresses
}

fn examine_distance(findings: &mut Findings, card: &Path, workers: &[Placement]) {
    let Some(node) = host::number(card.join("device/numa_node")) else { return };
    let distances = host::text(format!("/sys/devices/system/node/node{node}/distance"));
    for (worker, cpu) in workers
        .iter()
        .filter_map(|worker| Some((worker, cores::cpu_of(worker)?)))
        .filter(|(_, cpu)| cpu.numa_node != node)
    {
        let distance = distances.split_whitespace().nth(cpu.numa_node).unwrap_or("unknown");
        findings.warn(
            "numa",
            format_args!(
                "{} is on node {}, at distance {distance} from {} on node {node}",
                worker.plan.name,
                cpu.numa_node,
                host::name(card)
            ),
            format_args!(
                "choose workers.cores from {}",
                host::text(card.join("device/local_cpulist"))
            ),
        );
    }
}

fn examine_memlock(findings: &mut Findings, severity: Severity, workers: &[Placement]) {
    // A pool, a completion queue, the shared buffers and one connection's buffers for each worker.
    let bytes_of = |settings: &Settings| {
        settings.pool_size
            + 64 * settings.completion_queue
            + settings.shared_buffer_bytes()
            + (3 * settings.credits + 2) * (settings.small_message + 128)
    };
    let needed: usize = workers.iter().map(|worker| bytes_of(&worker.settings)).sum();
    let capabilities = host::field("/proc/self/status", "CapEff:")
        .and_then(|mask| u64::from_str_radix(&mask, 16).ok());
    // Only the first user namespace, which maps every id, has the capability that counts.
    let is_first_namespace = host::text("/proc/self/uid_map").ends_with(&u32::MAX.to_string());
    let is_exempt = is_first_namespace && capabilities.is_some_and(|mask| mask & CAP_IPC_LOCK != 0);
    let detail = format!(
        "RDMA locks {} ({needed} bytes), and more for each further card, window and connection",
        mib(needed)
    );
    match rustix::process::getrlimit(rustix::process::Resource::Memlock)
        .current
        .filter(|_| !is_exempt)
    {
        Some(limit) if limit < needed as u64 => findings.add(
            severity,
            "memlock",
            format_args!("{detail}, but the limit is {}", mib(limit as usize)),
            "ulimit -l unlimited (LimitMEMLOCK=infinity, docker run --ulimit memlock=-1)",
        ),
        _ => findings.fine("memlock", detail),
    }
}
