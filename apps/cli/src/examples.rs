//! The examples at the foot of each command's help.

pub const ALL: &str = "Examples:
  sidelane bench latency             time round trips between two processes
  sidelane doctor --config app.toml  check a configuration against this host
  sidelane stat 4242                 look inside a running service
  sidelane run -- redis-server       carry a program's TCP connections";

pub const BENCH: &str = "Examples:
  sidelane bench latency
  sidelane bench bandwidth --size 1MiB --verify";

pub const SERVE: &str = "Examples:
  sidelane bench serve shm://bench --core 2
  sidelane bench serve 'tcp://*:7471'
  sidelane bench serve 'rdma://*:7471' --idle adaptive";

pub const LATENCY: &str = "Examples:
  sidelane bench latency --size 8..4KiB --cores 2,3
  sidelane bench latency --op call --rate 100k --duration 10s --out results
  sidelane bench latency --connect rdma://10.0.0.7:7471 --op read";

pub const RATE: &str = "Examples:
  sidelane bench rate --json
  sidelane bench rate --op call --in-flight 256";

pub const BANDWIDTH: &str = "Examples:
  sidelane bench bandwidth --verify
  sidelane bench bandwidth --connect rdma://10.0.0.7:7471 --op write --size 64KiB";

pub const REPORT: &str = "Examples:
  sidelane bench report before after --out comparison";

pub const DOCTOR: &str = "Examples:
  sidelane doctor
  sidelane doctor --config service.toml --table sidelane --json
  sidelane doctor --connect rdma://10.0.0.7:7471    against `sidelane bench serve` there";

pub const STAT: &str = "Examples:
  sidelane stat 4242
  watch sidelane stat 4242
  sidelane stat 4242 --json";

pub const STREAM: &str = "Examples:
  sidelane stream -b shm://test -S 64 -C 1 -I 100000    the server
  sidelane stream -s shm://test -S 64 -C 1 -I 100000    the client, with the same test
  sidelane stream -s tcp://10.0.0.7:7471                over TCP, against -b 'tcp://*:7471'
  sidelane stream -s 10.0.0.7 -T v                      against `rstream -T v` on that host";

pub const RUN: &str = "Examples:
  sidelane run -- redis-server
  sidelane run --ports 6379 --log - -- redis-benchmark -c 1";

pub const NINEP: &str = "Examples:
  sidelane 9p serve /srv/data --listen shm://data
  sidelane 9p get shm://data models/large.bin";

pub const NINEP_SERVE: &str = "Examples:
  sidelane 9p serve /srv/data --listen shm://data --read-only
  sidelane 9p serve /srv/data --listen 'rdma://*:5640' --allow 10.0.0.0/24
  mount -t 9p -o trans=rdma,port=5640 10.0.0.7 /mnt    on a client
  sidelane 9p serve /srv/data --listen 'tcp://*:5640' --allow 10.0.0.0/24
  mount -t 9p -o trans=tcp,port=5640 10.0.0.7 /mnt";

pub const NINEP_LS: &str = "Examples:
  sidelane 9p ls shm://data
  sidelane 9p ls -l tcp://10.0.0.7:5640 models";

pub const NINEP_GET: &str = "Examples:
  sidelane 9p get shm://data models/large.bin          to ./large.bin
  sidelane 9p get rdma://10.0.0.7:5640 models backup   a whole directory, as cp -r would
  sidelane 9p get shm://data logs/today - | grep error";

pub const NINEP_PUT: &str = "Examples:
  sidelane 9p put shm://data models/large.bin ./new.bin    the server's path comes first
  tar -c src | sidelane 9p put rdma://10.0.0.7:5640 src.tar -";

pub const MAN: &str = "Examples:
  sidelane man ~/.local/share/man/man1";

pub const COMPLETIONS: &str = "Examples:
  sidelane completions bash > ~/.local/share/bash-completion/completions/sidelane
  sidelane completions fish > ~/.config/fish/completions/sidelane.fish";
