//! `--out`, and `bench report`.

use std::path::Path;

use super::*;

/// What format 1 has held from its first day, which must keep opening.
const FIRST_FORMAT: &str = r#"{"format":1,"transport":"shm","op":"send","size":32,"verify":false,
"messages":1000,"errors":0,"seconds":0.001,"messages_per_s":1e6,"bytes_per_s":3.2e7,
"round_trip_ns":{"mean":1000.0,"min":90,"p50":111,"p90":150,"p99":222,"p99_9":333,"p99_99":444,"max":555},
"client":{"core":0,"idle":"spin","page_size":4096,"pages":"4 KiB pages"},
"server":{"core":1,"idle":"spin","page_size":4096,"pages":"4 KiB pages"},
"clock":"cpu counter","clock_read_ns":9.5,"warnings":[]}"#;

fn run_in(directory: impl AsRef<Path>, arguments: &str) -> Output {
    command(arguments).current_dir(directory).output().unwrap()
}

fn names(directory: impl AsRef<Path>) -> String {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names.join(" ")
}

/// The text of a plot, which must be well-formed and have only finite numbers.
fn plot_text(path: impl AsRef<Path>) -> String {
    let svg = fs::read_to_string(path).unwrap();
    assert!(!svg.contains("NaN") && !svg.contains("inf"), "{svg}");
    let document = roxmltree::Document::parse(&svg).unwrap();
    document.descendants().filter(|node| node.is_text()).filter_map(|node| node.text()).collect()
}

mod shm {
    use super::*;

    #[test]
    fn out_writes_every_file_beside_the_users_own_and_replaces_none() {
        let directory = tempfile::tempdir().unwrap();
        let out = directory.path();
        fs::write(out.join("notes.txt"), "mine").unwrap();
        let printed = json(&run_in(out, "bench latency --count 1000 --json --out ."));
        let all = "latency.hgrm latency.hlog notes.txt percentiles.svg report.html results.json \
            throughput.svg timeline.svg";
        assert_eq!(names(out), all);
        let read = |name| fs::read_to_string(out.join(name)).unwrap();
        let (file, page) = (read("results.json"), read("report.html"));
        let kept: Value = serde_json::from_str(&file).unwrap();
        assert!(printed.as_object().unwrap().iter().all(|(key, value)| kept[key] == *value));
        for part in ["bench latency --count 1000", "Linux ", "[pool]", "core ", "<svg"] {
            assert!(page.contains(part), "{part}");
        }
        assert!(!page.contains("src=") && !page.contains("href="));
        assert!(plot_text(out.join("percentiles.svg")).contains("99.9%"));
        let max = printed["round_trip_ns"]["max"].as_f64().unwrap() / 1e3;
        assert!(read("latency.hgrm").contains(&format!("{max:.3} 1.000000000000       1000\n")));

        for (target, cause) in
            [(".", "there already"), ("notes.txt", "is a file"), ("notes.txt/x", "cannot keep")]
        {
            expect_failure(
                &run_in(out, &format!("bench rate --duration 1h --out {target}")),
                2,
                &[cause],
            );
        }
        assert_eq!(
            (names(out), read("results.json"), read("notes.txt")),
            (all.into(), file, "mine".into())
        );
    }

    #[test]
    #[ignore = "needs SIDELANE_TEST_PYTHON, a Python with hdrhistogram"]
    fn another_implementation_reads_the_interval_log_and_gets_the_same_percentiles() {
        let directory = tempfile::tempdir().unwrap();
        let report =
            json(&run_in(&directory, "bench latency --rate 21.3k --duration 770ms --json --out ."));
        let output = Command::new(std::env::var_os("SIDELANE_TEST_PYTHON").unwrap())
            .args(["-c", include_str!("read_interval_log.py")])
            .arg(directory.path().join("latency.hlog"))
            .output()
            .unwrap();
        let read = json(&output);
        assert!(
            read["messages"] == report["messages"] && read["intervals"].as_u64() > Some(1),
            "{read}"
        );
        for key in ["p50", "p90", "p99", "p99_9", "p99_99", "max"] {
            assert_eq!(read["times"][key].as_u64().unwrap(), report["round_trip_ns"][key], "{key}");
        }
    }

    #[test]
    fn sweeps_are_tabled_plotted_and_overlaid() {
        let directory = tempfile::tempdir().unwrap();
        let table = run_in(&directory, "bench latency --size 0,1..4 --count 50 --out sizes").stdout;
        let sizes = text(&table).lines().filter_map(|line| line.trim().split_once(" B  "));
        assert_eq!(sizes.map(|(size, _)| size).collect::<Vec<_>>(), ["0", "1", "2", "4"]);
        assert!(names(directory.path().join("sizes")).contains("latency-004-4B.hlog"));
        let sweep =
            json(&run_in(&directory, "bench rate --rate 1k,2k --count 5 --json --out rates"));
        assert_eq!(sweep["runs"][1]["rate"]["asked_per_s"], 2000.0);

        for out in ["sidelane-report", "sidelane-report-2"] {
            let output = run_in(&directory, "bench report sizes rates/");
            assert!(
                output.status.success() && text(&output.stdout).lines().count() == 7,
                "{output:?}"
            );
            let plot = |name| plot_text(directory.path().join(out).join(name));
            assert!(
                ["sizes, 4 B", "rates, 2.00 k/s"]
                    .iter()
                    .all(|line| plot("percentiles.svg").contains(line))
            );
            assert!(plot("size-latency.svg").contains("sizes, p99"));
            assert!(plot("rate-achieved.svg").contains("rates"));
        }
    }

    #[test]
    fn a_result_file_reads_the_same_however_it_was_saved_or_says_what_is_wrong() {
        let directory = tempfile::tempdir().unwrap();
        let report = |contents: &[u8]| {
            fs::write(directory.path().join("saved.json"), contents).unwrap();
            run_in(&directory, "bench report saved.json")
        };
        let table = report(FIRST_FORMAT.as_bytes()).stdout;
        assert!(text(&table).contains("222 ns"), "{}", text(&table));
        let value: Value = serde_json::from_str(FIRST_FORMAT).unwrap();
        let edited = format!("\u{feff}{value:#}\n").replace('\n', "\r\n");
        let wide: Vec<u8> = edited.encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert!([edited.as_bytes(), &wide].iter().all(|saved| report(saved).stdout == table));
        let broken = [
            (FIRST_FORMAT[..99].to_owned(), "cut short"),
            (FIRST_FORMAT.replace("\"format\":1", "\"format\":2"), "format 2"),
            (FIRST_FORMAT.replace("222", "\"fast\""), "round_trip_ns.p99"),
            (FIRST_FORMAT.replace("\"op\"", "\"po\""), "`op`"),
            (FIRST_FORMAT.replace(":32", " 32"), "line 1"),
            ("[]".to_owned(), "no result file"),
        ];
        for (contents, cause) in broken {
            expect_failure(&report(contents.as_bytes()), 2, &["saved.json", cause]);
        }
        expect_failure(&run_in(&directory, "bench report ."), 2, &["results.json", "--out"]);
    }

    #[test]
    fn users_text_stays_text() {
        const MARKUP: &str = "<b>\"a\"&'b'\u{1b}[2J\n0.0,1.0,\u{ffff}";
        let directory = tempfile::tempdir().unwrap();
        let mut value: Value = serde_json::from_str(FIRST_FORMAT).unwrap();
        for key in ["op", "transport", "clock", "command", "config", "version"] {
            value[key] = MARKUP.into();
        }
        (value["warnings"], value["client"]["pages"]) = ([MARKUP].into(), MARKUP.into());
        fs::write(directory.path().join("odd.json"), value.to_string()).unwrap();
        for arguments in ["bench latency --count 9 --out", "bench report --out both odd.json"] {
            let output = command(arguments).arg(MARKUP).current_dir(&directory).output().unwrap();
            assert!(output.status.success(), "{output:?}");
            assert!(!output.stdout.contains(&0x1b) && !output.stderr.contains(&0x1b));
        }
        let read =
            |folder, name| fs::read_to_string(directory.path().join(folder).join(name)).unwrap();
        for page in [read(MARKUP, "report.html"), read("both", "report.html")] {
            assert!(
                page.contains("&lt;b&gt;") && !page.contains("<b>") && !page.contains('\u{1b}')
            );
        }
        assert!(plot_text(directory.path().join("both/percentiles.svg")).contains("<b>\"a\"&'b'"));
        assert!(!read(MARKUP, "latency.hlog").contains("\n0.0,1.0,"));
    }
}
