use super::*;
use crate::{Idle, Policy};

const SAMPLE: &str = r#"
[workers]
cores = "2-5,8"        # one worker on each
idle = "adaptive"

[workers.named.slow]
idle = "sleep"
pool.size = "4MiB"

[workers.named.bare]

[pool]
size = "128MiB"
hugepages = "require"
"#;

fn load(bytes: &[u8]) -> Result<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Config::load(&file)
}

#[test]
fn an_empty_file_is_the_default() {
    assert_eq!(load(b"").unwrap().settings, Config::default().settings);
}

#[test]
fn the_file_and_the_builder_agree_and_read_back() {
    let built = Config::builder()
        .cores(&[2, 3, 4, 5, 8])
        .idle(Idle::Adaptive)
        .worker(NamedWorker::new("slow").idle(Idle::Sleep).pool_size(4 << 20))
        .worker(NamedWorker::new("bare"))
        .set("pool.size", "128M")
        .hugepages(Policy::Require)
        .build()
        .unwrap();
    assert_eq!(SAMPLE.parse::<Config>().unwrap().settings, built.settings);
    assert_eq!(built.to_toml().parse::<Config>().unwrap().settings, built.settings);
}

#[test]
fn a_file_as_people_save_it_reads_as_a_clean_one() {
    let utf16 = |unit: fn(u16) -> [u8; 2]| -> Vec<u8> {
        format!("\u{feff}{SAMPLE}").encode_utf16().flat_map(unit).collect()
    };
    let variants: [Vec<u8>; 8] = [
        format!("\u{feff}{}", SAMPLE.replace('\n', "\r\n")).into(),
        utf16(u16::to_le_bytes),
        utf16(u16::to_be_bytes),
        [utf16(u16::to_le_bytes), b"\n".into()].concat(),
        [b"# caf\xe9\n", SAMPLE.as_bytes()].concat(),
        SAMPLE.replace("\"2-5,8\"", "[2, \"3 - 5\", 8]").into(),
        SAMPLE.replace("128MiB", " 128 mb ").replace("require", "Require").into(),
        SAMPLE.replace("\"128MiB\"", "134_217_728").into(),
    ];
    for variant in variants {
        assert_eq!(load(&variant).unwrap().settings, SAMPLE.parse::<Config>().unwrap().settings);
    }
}

#[test]
fn a_mistake_gets_one_line_with_the_place_the_cause_and_the_remedy() {
    let cases = [
        ("[pool]\nsiez = 1", "line 2: pool.siez: unknown key; did you mean pool.size?"),
        ("[worker]\nidle = 'spin'", "line 2: worker.idle: unknown key; did you mean workers.idle?"),
        ("hugepages = 'off'", "did you mean pool.hugepages?"),
        ("[pools]", "line 1: pools: unknown key"),
        ("workers = 4", "line 1: workers: this is a table"),
        (
            "[workers.named.a]\ncores = 1",
            "line 2: workers.named.a.cores: unknown key; did you mean core?",
        ),
        ("[workers.named.'a b']", "line 1: workers.named.a b: this is not a worker's name"),
        ("[workers]\nidle = 'fast'", "write one of spin, adaptive, sleep"),
        ("[workers]\ncores = '5-2'", "line 2: workers.cores: the range \"5-2\" runs backwards"),
        ("[workers]\ncores = []", "is not a core number"),
        ("[workers]\ncores = 1\ncount = 2", "line 3: workers.count: workers.cores is set too"),
        (
            "[pool]\nsize = 64",
            "line 2: pool.size: 64 is out of range; choose from 256KiB to 128GiB",
        ),
        ("[pool]\n\nsize = 64MiB", "line 3: not valid TOML"),
        ("[pool]\nsize = “64MiB”", "use straight quotes"),
        ("[connection]\nring = 5000", "is not a power of two; try 8KiB"),
        ("[timeouts]\nclose = 5", "write it with a unit"),
        ("[shm]\nallow_users = ['no such user']", "there is no user"),
        ("[auto]\ntransports = ['tcp', 'tls']", "line 2: auto.transports: with tcp beside tls"),
        ("[auto]\ntransports = []", "list one or more of"),
        ("[auto]\ntransports = ['shm', 'udp']", "write one of shm, rdma, tcp, tls"),
        ("[tls]\ncertificate = 'a.pem'", "line 2: tls.certificate: it needs its private key"),
        ("[tls]\nkey = '-----BEGIN PRIVATE KEY-----'", "line 2: tls.key: this is not a path"),
        ("[tls]\nclient_certificates = 'require'", "set tls.authority"),
        ("[tls]\nserver_name = 'host:7471'", "is not a host"),
    ];
    for (text, expected) in cases {
        let message = text.parse::<Config>().unwrap_err().to_string();
        assert!(message.contains(expected) && !message.contains('\n'), "{text:?} gave {message:?}");
    }
}

#[test]
fn a_relative_path_starts_at_the_file_that_names_it_and_reads_back() {
    let config = load(b"[tls]\nauthority = 'keys/a \"b\".pem'").unwrap();
    assert_eq!(config.settings.tls_authority, Some(std::env::temp_dir().join("keys/a \"b\".pem")));
    assert_eq!(config.to_toml().parse::<Config>().unwrap().settings, config.settings);
    let built = Config::builder().tls_authority("a.pem".into()).build().unwrap();
    assert_eq!(built.settings.tls_authority, Some(std::env::current_dir().unwrap().join("a.pem")));
}

#[test]
fn settings_can_sit_in_a_table_of_the_services_own_file() {
    let own = format!("port = 80\n[pool]\nthreads = 3\n{}", SAMPLE.replace("\n[", "\n[net.card."));
    let file = tempfile::NamedTempFile::new().unwrap();
    let load = |text: &str, table| {
        std::fs::write(&file, text).unwrap();
        Config::load_table(&file, table).map_err(|error| error.to_string())
    };
    let clean = SAMPLE.parse::<Config>().unwrap().settings;
    assert_eq!(load(&own, "net.card").unwrap().settings, clean);
    assert!(load(&own, "net.lanes").unwrap_err().contains("there is no table [net.lanes]"));
    assert!(load(&own, "port").unwrap_err().contains("there is no table [port]"));
    let mistake = load(&own.replace("adaptive", "fast"), "net.card").unwrap_err();
    assert!(mistake.contains(":7: workers.idle: \"fast\" is not a choice"), "{mistake}");
}

#[test]
fn settings_can_be_a_field_of_the_services_own() {
    #[derive(Debug, serde::Deserialize)]
    struct Service {
        sidelane: Config,
    }
    let json = r#"{"sidelane": {"pool": {"size": 134217728, "hugepages": "require"}, "workers":
        {"cores": [2, "3-5", 8], "idle": "adaptive",
         "named": {"slow": {"idle": "sleep", "pool": {"size": "4M"}}, "bare": {}}}}}"#;
    let service: Service = serde_json::from_str(json).unwrap();
    assert_eq!(service.sidelane.settings, SAMPLE.parse::<Config>().unwrap().settings);
    let error = toml::from_str::<Service>("[sidelane.pool]\nsiez = 1").unwrap_err();
    assert!(error.to_string().contains("did you mean pool.size?"), "{error}");
}

#[test]
fn variables_override_a_file_and_a_mistaken_one_is_named() {
    let with = |variables: &[(&str, &str)]| {
        let all = variables.iter().map(|(name, value)| (name.into(), value.into()));
        let built = SAMPLE.parse::<Config>().unwrap().to_builder().variables(all).build();
        built.map(|config| config.settings).map_err(|error| error.to_string())
    };
    let settings = with(&[
        ("SIDELANE_POOL_SIZE", "\"1 gib\"\r"),
        ("SIDELANE_WORKERS_COUNT", "2"),
        ("SIDELANE_WORKERS_NAMED_SLOW_CORE", "7"),
        ("SIDELANE_WORKERS_IDLE", ""),
        ("SIDELANE_DIR", "/run"),
        ("SIDELANE_SERVICE_HOST", "10.0.0.1"),
    ]);
    let Settings { pool_size, count, cores, named, idle, .. } = &*settings.unwrap();
    assert_eq!((*pool_size, *count, cores.len()), (1 << 30, Some(2), 0));
    assert_eq!((named[0].core, *idle), (Some(7), Idle::Adaptive));
    assert_eq!(with(&[("SIDELANE_WORKERS_CORES", "[1, 3]")]).unwrap().cores, [1, 3]);
    for (variables, expected) in [
        (
            &[("SIDELANE_POOL_SIZ", "1G")][..],
            "SIDELANE_POOL_SIZ: unknown variable; did you mean SIDELANE_POOL_SIZE?",
        ),
        (
            &[("SIDELANE_POOL_SIZE", "1,5G")],
            "SIDELANE_POOL_SIZE: pool.size: \"1,5G\" is not a size",
        ),
        (&[("SIDELANE_POOL_SIZE", "1")], "SIDELANE_POOL_SIZE: pool.size: 1 is out of range"),
        (&[("SIDELANE_WORKERS_CORES", "1"), ("SIDELANE_WORKERS_COUNT", "1")], "keep one of them"),
    ] {
        assert!(with(variables).unwrap_err().contains(expected), "{expected}");
    }
}

/// What Kubernetes sets for a Service, and Docker for a link, with a port or a variable of this name.
fn service_links(service: &str, inner: &str) -> Vec<(String, String)> {
    let endings = format!(
        "SERVICE_HOST=192.0.2.7 SERVICE_PORT=80 SERVICE_PORT_{inner}=80 PORT=tcp://192.0.2.7:80 \
         PORT_80_TCP=tcp://192.0.2.7:80 PORT_80_TCP_PROTO=tcp PORT_53_UDP_PORT=53 \
         PORT_9_SCTP_ADDR=192.0.2.7 PORT_90_TCP_PORT_END=99 NAME=/web/db ENV_{inner}=x"
    );
    let pairs = endings.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    pairs.map(|(ending, value)| (format!("{service}_{ending}"), value.to_owned())).collect()
}

#[test]
fn row_43_a_services_variables_are_ignored_and_typos_are_not() {
    let file = "[workers.named.service-port]\n[workers.named.env]".parse::<Config>().unwrap();
    let with = |variables: &[(String, String)]| {
        let all = variables.iter().map(|(name, value)| (name.into(), value.into()));
        file.to_builder().variables(all).build().map(|config| config.settings)
    };
    for service in ["", "_STATS", "_POOL", "_POOL_SIZE", "_RDMA_PORT", "_STREAM_ENV_2"] {
        let all = service_links(&format!("SIDELANE{service}"), "HTTP_METRICS");
        for some in all.chunks(1).chain([&all[..]]) {
            assert_eq!(with(some), Ok(file.settings.clone()), "{some:?}");
        }
        for typo in ["STATS_SERVICE", "STATS_SERV", "RDMA_PORT", "POOL_NAME", "STATS_ENV"] {
            let typo = (format!("SIDELANE_{typo}"), "1".to_owned());
            let mut mixed = vec![typo.clone()];
            mixed.extend(all.iter().filter(|(name, _)| *name != typo.0).cloned());
            assert!(with(&mixed).unwrap_err().to_string().contains("unknown variable"), "{typo:?}");
        }
    }
    let colliding = service_links("SIDELANE_WORKERS_NAMED", "CORE");
    assert_eq!(with(&colliding), Ok(file.settings.clone()));
    assert_eq!(with(&colliding[2..3]).unwrap().named[0].core, Some(80));
}
