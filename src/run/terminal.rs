//! Shows a run: the containers' output on stdout, untouched but for a prefix, and all else on stderr.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, IsTerminal, Write};

use indicatif::{MultiProgress, ProgressBar, ProgressStyle};
use mesolet_pod::{NamespacedName, PodBundle, PodExt, printable};
use tokio::sync::mpsc::Receiver;
use tokio::sync::watch;

use super::event::{RunEvent, Step, StopMode};
use crate::output::{self, LineKind, print_progress};

/// A longer line is broken, so that one container cannot fill the memory or hold the others' lines back.
const MAX_LINE: usize = 1 << 20;

pub(super) struct Terminal {
    several_pods: bool,
    quiet: bool,
    lines: Lines<BufWriter<io::Stdout>>,
    /// Draws nothing unless stderr is a terminal.
    bars: MultiProgress,
    pulls: BTreeMap<(NamespacedName, String), ProgressBar>,
    /// Both streams go to one screen, where a step must not begin in the middle of a line of output.
    shares_screen: bool,
}

fn short_name(pod: &NamespacedName) -> String {
    if pod.namespace == "default" { pod.name.clone() } else { pod.to_string() }
}

impl Terminal {
    pub(super) fn new(pods: &[PodBundle], quiet: bool) -> Self {
        let containers: usize = pods.iter().map(|bundle| bundle.pod().all_containers().count()).sum();
        Self {
            several_pods: pods.len() > 1,
            quiet,
            lines: Lines::new(BufWriter::with_capacity(64 << 10, io::stdout()), containers > 1),
            bars: MultiProgress::new(),
            pulls: BTreeMap::new(),
            shares_screen: io::stdout().is_terminal() && io::stderr().is_terminal(),
        }
    }

    /// Blocks until the events end. If stdout fails, it asks for the pods to be stopped, and shows only progress lines.
    /// The result is that of writing to stdout.
    pub(super) fn show(mut self, mut events: Receiver<RunEvent>, stop: &watch::Sender<StopMode>) -> io::Result<()> {
        let mut written = Ok(());
        while let Some(event) = events.blocking_recv() {
            if written.is_ok() {
                let flush = matches!(event, RunEvent::Step { .. }) || events.is_empty() || !self.pulls.is_empty();
                written = match event {
                    RunEvent::Pull { .. } => self.lines.out.flush(),
                    _ if self.pulls.is_empty() => self.write_output(&event, flush),
                    _ => self.bars.clone().suspend(|| self.write_output(&event, flush)),
                };
                if let Err(error) = &written {
                    if error.kind() != io::ErrorKind::BrokenPipe {
                        output::error(format!("cannot write the output: {error}"));
                    }
                    stop.send_modify(|mode| *mode = StopMode::Quick.max(*mode));
                }
            }
            self.show_progress(event);
        }
        self.pulls.values().for_each(ProgressBar::finish_and_clear);
        _ = self.lines.end(|_| true).and_then(|()| self.lines.out.flush());
        written
    }

    fn source(&self, pod: &NamespacedName, container: &str) -> String {
        if self.several_pods { format!("{}/{container}", short_name(pod)) } else { container.to_owned() }
    }

    fn write_output(&mut self, event: &RunEvent, flush: bool) -> io::Result<()> {
        match event {
            RunEvent::Output { pod, container, bytes } => self.lines.write(self.source(pod, container), bytes),
            RunEvent::Step { pod: Some(pod), step: Step::Exit { container, .. }, .. } => {
                let source = self.source(pod, container);
                self.lines.end(|it| it == source)
            }
            _ => Ok(()),
        }?;
        if flush { self.lines.out.flush() } else { Ok(()) }
    }

    fn show_progress(&mut self, event: RunEvent) {
        match event {
            RunEvent::Output { .. } => {}
            RunEvent::Pull { .. } if self.quiet => {}
            RunEvent::Pull { pod, image, done, total } => {
                let bar = self.pulls.entry((pod, image.clone())).or_insert_with(|| {
                    let style = ProgressStyle::with_template("         {wide_msg} [{bar:24}] {bytes}/{total_bytes}");
                    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
                    let bar = self.bars.add(ProgressBar::new(total.0).with_style(style));
                    bar.with_message(printable(&image).into_owned())
                });
                bar.set_length(total.0);
                bar.set_position(done.0);
            }
            RunEvent::Step { pod, step, text } => {
                let is_over = |(owner, pulled): &(NamespacedName, String)| match &step {
                    Step::Pulled { image } => Some(owner) == pod.as_ref() && image == pulled,
                    Step::End { .. } => Some(owner) == pod.as_ref(),
                    other => *other == Step::Error,
                };
                for (_, bar) in self.pulls.extract_if(.., |key, _| is_over(key)) {
                    bar.finish_and_clear();
                    self.bars.remove(&bar);
                }
                self.show_step(pod.as_ref().map(short_name), &step, &text);
            }
        }
    }

    fn show_step(&mut self, pod: Option<String>, step: &Step, text: &str) {
        let (kind, label) = match step {
            Step::Wait => (LineKind::Note, "wait"),
            Step::Offer => (LineKind::Step, "offer"),
            Step::Launch => (LineKind::Step, "launch"),
            Step::Pull => (LineKind::Step, "pull"),
            Step::Pulled { .. } => (LineKind::Step, "pulled"),
            Step::Start => (LineKind::Step, "start"),
            Step::Restart => (LineKind::Note, "restart"),
            Step::Ready => (LineKind::Step, "ready"),
            Step::Stop => (LineKind::Note, "stop"),
            Step::Exit { failed, .. } => (if *failed { LineKind::Error } else { LineKind::Step }, "exit"),
            Step::End { failed } => (if *failed { LineKind::Error } else { LineKind::Step }, "done"),
            Step::Warning => (LineKind::Warning, "warning"),
            Step::Error => (LineKind::Error, "error"),
        };
        let text = match (pod, step) {
            _ if self.quiet && matches!(kind, LineKind::Step | LineKind::Note) => return,
            (Some(pod), Step::Error) => format!("cannot run pod {pod}: {text}"),
            (Some(pod), Step::End { .. } | Step::Ready) => format!("pod {pod} {text}"),
            (Some(pod), _) if self.several_pods => format!("{pod}: {text}"),
            _ => text.to_owned(),
        };
        self.bars.suspend(|| {
            if self.shares_screen && std::mem::take(&mut self.lines.mid_line) {
                _ = io::stderr().write_all(b"\n");
            }
            print_progress(kind, label, &text);
        });
    }
}

/// Writes one container's output as it comes, or that of several in whole lines, each prefixed with its source.
struct Lines<W> {
    out: W,
    prefixed: bool,
    unfinished: BTreeMap<String, Vec<u8>>,
    mid_line: bool,
}

impl<W: Write> Lines<W> {
    fn new(out: W, prefixed: bool) -> Self {
        Self { out, prefixed, unfinished: BTreeMap::new(), mid_line: false }
    }

    fn write(&mut self, source: String, bytes: &[u8]) -> io::Result<()> {
        if !self.prefixed {
            self.mid_line = bytes.last().map_or(self.mid_line, |last| *last != b'\n');
            return self.out.write_all(bytes);
        }
        let mut line = self.unfinished.remove(&source).unwrap_or_default();
        for part in bytes.split_inclusive(|byte| *byte == b'\n') {
            line.extend_from_slice(part);
            if line.ends_with(b"\n") || line.len() >= MAX_LINE {
                write_line(&mut self.out, &source, &std::mem::take(&mut line))?;
            }
        }
        self.unfinished.extend((!line.is_empty()).then_some((source, line)));
        Ok(())
    }

    /// Writes the last line of each source that has ended, though it lacks its newline.
    fn end(&mut self, has_ended: impl Fn(&str) -> bool) -> io::Result<()> {
        let mut finished = self.unfinished.extract_if(.., |source, _| has_ended(source));
        finished.try_for_each(|(source, line)| write_line(&mut self.out, &source, &line))
    }
}

fn write_line(out: &mut impl Write, source: &str, line: &[u8]) -> io::Result<()> {
    write!(out, "[{}] ", printable(source))?;
    out.write_all(line.strip_suffix(b"\n").unwrap_or(line))?;
    out.write_all(b"\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(prefixed: bool, pieces: &[(&str, &[u8])]) -> Vec<u8> {
        let mut lines = Lines::new(Vec::new(), prefixed);
        pieces.iter().for_each(|(source, bytes)| lines.write((*source).to_owned(), bytes).unwrap());
        lines.end(|_| true).unwrap();
        lines.out
    }

    #[test]
    fn the_bytes_of_a_single_container_pass_untouched() {
        assert_eq!(shown(false, &[("a", b"\xff\r\n"), ("a", b"no end")]), b"\xff\r\nno end");
    }

    #[test]
    fn the_lines_of_several_containers_never_mix() {
        let pieces: [(_, &[u8]); 3] = [("a", b"one"), ("b", b"two\n\nthree"), ("a", b" more\n")];
        assert_eq!(shown(true, &pieces), b"[b] two\n[b] \n[a] one more\n[b] three\n");
    }
}
