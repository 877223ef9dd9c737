//! Tests of the manual: its commands work as printed, its links resolve, and it stays short.

use std::fs;
use std::io::Write;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use mesolet_integration::{Machine, Runtime};

/// The most words that the README and the pages outside `docs/reference` may have together.
const MAX_WORDS: usize = 20_000;

const GETTING_STARTED: &str = "docs/guide/getting-started.md";

/// The README, which installs mesolet, and the guides that then use it on the reader's own cluster.
const README_AND_GUIDES: [&str; 4] =
    ["README.md", "docs/guide/run.md", "docs/guide/pod-directory.md", "docs/guide/kubernetes.md"];

/// Stubs for the commands that cannot run inside a test. `cargo` links the binary under test (`$0`) instead of
/// building, `make test` does nothing, and `mesolet scheduler` is stopped once it is ready.
const STUBS: &str = r#"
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

fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

/// Reads a file whose path is relative to the repository.
fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(repository().join(path)).unwrap()
}

/// The Markdown files below a directory, at any depth. All paths are relative to the repository.
fn pages_below(directory: &Path) -> Vec<PathBuf> {
    let mut pages = Vec::new();
    for entry in fs::read_dir(repository().join(directory)).unwrap() {
        let entry = entry.unwrap();
        let path = directory.join(entry.file_name());
        if entry.file_type().unwrap().is_dir() {
            pages.extend(pages_below(&path));
        } else if path.extension().is_some_and(|extension| extension == "md") {
            pages.push(path);
        }
    }
    pages
}

/// The commands in a page's `sh` blocks, with continued lines joined.
fn shell_commands(page: impl AsRef<Path>) -> Vec<String> {
    let text = read(page).replace("\\\n", "");
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    blocks.flat_map(str::lines).filter(|line| !line.is_empty()).map(str::to_owned).collect()
}

/// Runs the pages' commands in one shell, in a checkout with nothing built, and returns their stdout.
fn run_pages(machine: &Machine, pages: &[&str]) -> String {
    for name in ["Cargo.toml", "Makefile", "deploy", "examples", "scripts"] {
        symlink(repository().join(name), machine.dir().join(name)).unwrap();
    }
    let commands: Vec<_> = pages.iter().flat_map(shell_commands).collect();
    let steps = commands.iter().enumerate().map(|(step, command)| format!("{command}\necho 'step {step} done' >&2\n"));
    let script = STUBS.to_owned() + &steps.collect::<String>();
    let shell = machine.spawn(machine.command("bash").args(["-c", &script]).arg(machine.binary()));
    for (step, command) in commands.iter().enumerate() {
        shell.wait_until(&format!("the end of `{command}`"), || shell.stderr().contains(&format!("step {step} done")));
    }
    shell.wait().success().stdout
}

/// The anchor that GitHub gives a heading.
fn anchor(heading: &str) -> String {
    let hyphenated = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
    hyphenated.replace(|character: char| !character.is_alphanumeric() && character != '-' && character != '_', "")
}

/// Whether a relative link in a page leads to a file, and to a heading in it if the link names one.
fn link_resolves(page: &Path, link: &str) -> bool {
    let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
    let target = if file.is_empty() { page.to_owned() } else { page.with_file_name(file) };
    if !repository().join(&target).exists() {
        return false;
    }
    fragment.is_empty() || read(target).lines().any(|line| line.starts_with('#') && anchor(line) == fragment)
}

#[test]
#[ignore = "make test-long"]
fn the_commands_of_the_readme_and_the_guides_work() {
    let machine = Machine::start(Runtime::Docker);
    // The guides expect the reader to have pod.yaml, a directory of manifests, a master named mesos and a kubeconfig.
    machine.write("pod.yaml", include_str!("../../../examples/hello.yaml"));
    fs::create_dir(machine.dir().join("manifests")).unwrap();
    let mut hosts = fs::File::options().append(true).open(machine.dir().join("hosts")).unwrap();
    writeln!(hosts, "127.0.0.1 mesos").unwrap();
    let (_mesos, plane) = (machine.start_mesos(&[]), machine.start_control_plane());
    fs::copy(plane.kubeconfig(), machine.dir().join("scheduler.kubeconfig")).unwrap();
    assert!(run_pages(&machine, &README_AND_GUIDES).contains("Hello from pod hello"));
}

#[test]
#[ignore = "make test-long"]
fn the_commands_of_getting_started_work() {
    let machine = Machine::start(Runtime::Docker);
    let output = run_pages(&machine, &[GETTING_STARTED]);
    assert!(output.contains("Hello from pod hello") && output.contains("failures 0"), "{output}");
    assert_eq!(output.matches("Served by site-").count(), 2, "from outside and from inside: {output}");
    machine.assert_clean();
}

#[test]
fn every_sh_block_is_in_a_page_that_a_test_runs() {
    for page in pages_below(Path::new("docs")) {
        let is_run = README_AND_GUIDES.iter().chain([&GETTING_STARTED]).any(|tested| page == Path::new(tested));
        assert!(is_run || shell_commands(&page).is_empty(), "run {page:?} in a test, or use `console` blocks there");
    }
}

#[test]
fn every_link_leads_to_a_file_and_its_heading() {
    let top_level = ["README.md", "CHANGELOG.md"].map(PathBuf::from);
    let mut broken = Vec::new();
    for page in ["docs", "integration"].map(Path::new).into_iter().flat_map(pages_below).chain(top_level) {
        let text = read(&page);
        for link in text.split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            if !link.contains("://") && !link_resolves(&page, link) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty(), "{broken:#?}");
}

#[test]
fn the_pages_outside_the_reference_stay_within_the_word_limit() {
    let mut pages = pages_below(Path::new("docs"));
    pages.retain(|page| !page.starts_with("docs/reference"));
    pages.push("README.md".into());
    let words: usize = pages.iter().map(|page| read(page).split_whitespace().count()).sum();
    assert!(words <= MAX_WORDS, "the README and the pages outside docs/reference have {words} words");
}
