//! The commands of the README and of the getting-started page are run as they are printed, and every link leads
//! somewhere.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use mesolet_integration::{Machine, Runtime};

/// What a page cannot do from within a test: build, run the tests, or run for ever.
const PRELUDE: &str = r#"
set -eo pipefail
mkdir -p target/debug ~/.cargo/bin && PATH=~/.cargo/bin:$PATH
cat >~/.cargo/bin/cargo <<END && chmod +x ~/.cargo/bin/cargo
#!/bin/sh
case \$1 in build) ln -f "$0" target/debug/ ;; install) ln -f "$0" ~/.cargo/bin/ ;; *) exit 1 ;; esac
END
make() { [[ $1 == test ]] || command make "$@"; }
mesolet() {
  [[ $1 == scheduler ]] || { command mesolet "$@"; return; }
  env mesolet "$@" &
  until curl -sf 127.0.0.1:10251/readyz; do kill -0 $! && sleep 0.1 || return; done
  kill $! && wait $!
}
"#;

fn sources() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap().to_owned()
}

/// Runs a page's `sh` blocks in one shell, in a checkout with nothing built, and returns what they print.
fn follow(machine: &Machine, page: &str) -> String {
    for name in ["Cargo.toml", "Makefile", "deploy", "examples", "scripts"] {
        symlink(sources().join(name), machine.dir().join(name)).unwrap();
    }
    let text = fs::read_to_string(sources().join(page)).unwrap();
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let blocks = blocks.collect::<String>().replace("\\\n", "");
    let commands = Vec::from_iter(blocks.lines().filter(|line| !line.is_empty()));
    let steps = commands.iter().enumerate().map(|(step, command)| format!("{command}\necho 'step {step} done' >&2\n"));
    let script = PRELUDE.to_owned() + &steps.collect::<String>();
    let shell = machine.spawn(machine.command("bash").args(["-c", &script]).arg(machine.binary()));
    for (step, command) in commands.iter().enumerate() {
        shell.wait_until(&format!("the end of `{command}`"), || shell.stderr().contains(&format!("step {step} done")));
    }
    shell.wait().success().stdout
}

#[test]
#[ignore = "make test-long"]
fn the_readme() {
    let machine = Machine::start(Runtime::Docker);
    // The reader's own: pod.yaml, DIR, the kubeconfig F, and a master called mesos.
    machine.write("pod.yaml", include_str!("../../../examples/hello.yaml"));
    fs::create_dir(machine.dir().join("DIR")).unwrap();
    let mut hosts = fs::File::options().append(true).open(machine.dir().join("hosts")).unwrap();
    writeln!(hosts, "127.0.0.1 mesos").unwrap();
    let (_mesos, plane) = (machine.start_mesos(&[]), machine.start_control_plane());
    fs::copy(plane.kubeconfig(), machine.dir().join("F")).unwrap();
    assert!(follow(&machine, "README.md").contains("Hello from pod hello"));
}

#[test]
#[ignore = "make test-long"]
fn getting_started() {
    let machine = Machine::start(Runtime::Docker);
    let output = follow(&machine, "docs/getting-started.md");
    assert!(output.contains("Hello from pod hello") && output.contains("failures 0"), "{output}");
    assert_eq!(output.matches("Served by site-").count(), 2, "from outside and from inside: {output}");
    machine.assert_clean();
}

#[test]
fn every_link_leads_to_a_file_and_its_heading() {
    let docs = fs::read_dir(sources().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let docs = docs.filter(|path| path.extension().is_some_and(|it| it == "md"));
    let pages = docs.chain(["README.md", "CHANGELOG.md"].map(|name| sources().join(name)));
    let anchor = |heading: &str| {
        let kept = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        kept.replace(|it: char| !it.is_alphanumeric() && it != '-' && it != '_', "")
    };
    let mut broken = Vec::new();
    for page in pages {
        let text = fs::read_to_string(&page).unwrap();
        let links = text.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, heading) = link.split_once('#').map_or((link, None), |(file, heading)| (file, Some(heading)));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has = |wanted| {
                let text = fs::read_to_string(&target).unwrap_or_default();
                text.lines().any(|line| line.starts_with('#') && anchor(line) == wanted)
            };
            if !target.exists() || !heading.is_none_or(has) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}
