//! Tests of the commands that need the guest.

use super::*;

#[test]
#[ignore = "needs the guest"]
fn doctor_sees_the_card_and_a_containers_limits() {
    let report = json(&command("doctor --json").output().unwrap());
    assert!(finding(&report, "rdma", "ok")["detail"].as_str().unwrap().contains("192.0.2.1"));
    assert!(
        finding(&report, "mtu", "warning")["remedy"]
            .as_str()
            .unwrap()
            .contains("ip link set rdma0 mtu")
    );

    assert!(finding(&report, "connection", "ok")["detail"].as_str().unwrap().contains("192.0.2.1"));

    let config = config_file("pool.hugepages = 'require'\nrdma.source = '192.0.2.1'");
    let script = "chmod 644 $1; mount -t cgroup2 none /sys/fs/cgroup; mount -t tmpfs none /dev/infiniband; cd /sys/fs/cgroup; \
            echo +cpu +hugetlb >cgroup.subtree_control; mkdir doctor; cd doctor; echo 50000 >cpu.max; echo 0 >hugetlb.2MB.max; echo $$ >cgroup.procs; \
            exec prlimit --memlock=65536 --nofile=256 setpriv --reuid=65534 $0 doctor --json --config $1";
    let output =
        Command::new("sh").args(["-ec", script, &binary()]).arg(config.path()).output().unwrap();
    Command::new("umount").args(["/dev/infiniband", "/sys/fs/cgroup"]).output().unwrap();
    let expected = [
        ("cpu quota", "warning"),
        ("hugepages", "error"),
        ("memlock", "error"),
        ("device nodes", "error"),
        ("descriptors", "warning"),
    ];
    assert!(expected.iter().all(|(subject, severity)| {
        finding(&json(&output), subject, severity)["remedy"].is_string()
    }));
    assert_eq!(output.status.code(), Some(1));
}
