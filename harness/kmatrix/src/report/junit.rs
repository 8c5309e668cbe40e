//! junit.xml: a test suite for each cell. It is written as it is made, since it can have a million tests.

use std::io::{self, Write};

use kmatrix_model::results::{Results, TestResult};
use kmatrix_model::text::printable;
use kmatrix_model::verdict::Outcome;
use quick_xml::Writer;
use quick_xml::events::{BytesDecl, BytesText, Event};

/// The element that says how a test did not pass.
fn element(test: &TestResult) -> Option<&'static str> {
    Some(match test.outcome {
        Outcome::Pass => return None,
        Outcome::Skip | Outcome::Xfail | Outcome::Ignored => "skipped",
        Outcome::Error => "error",
        Outcome::Fail | Outcome::Flaky | Outcome::Timeout | Outcome::Splat | Outcome::Crash => {
            "failure"
        }
    })
}

/// The number of tests, and of those that skipped, had an error and failed.
fn counts<'a>(tests: impl Iterator<Item = &'a TestResult>) -> [String; 4] {
    let mut counts = [0usize; 4];
    for test in tests {
        counts[0] += 1;
        for (count, kind) in counts[1..].iter_mut().zip(["skipped", "error", "failure"]) {
            *count += usize::from(element(test) == Some(kind));
        }
    }
    counts.map(|count| count.to_string())
}

pub fn write(results: &Results, out: &mut dyn Write) -> io::Result<()> {
    let mut xml = Writer::new_with_indent(out, b' ', 4);
    xml.write_event(Event::Decl(BytesDecl::new("1.0", Some("UTF-8"), None)))?;
    let [tests, _, errors, failures] = counts(results.tests().map(|(_, test)| test));
    let all = [
        ("name", "kmatrix"),
        ("tests", &tests),
        ("failures", &failures),
        ("errors", &errors),
    ];
    xml.create_element("testsuites")
        .with_attributes(all)
        .write_inner_content(|xml| {
            for cell in &results.cells {
                let [tests, skipped, errors, failures] = counts(cell.tests.iter());
                let own = [
                    ("name", &*cell.id),
                    ("tests", &tests),
                    ("disabled", &skipped),
                    ("errors", &errors),
                    ("failures", &failures),
                ];
                let suite = xml.create_element("testsuite").with_attributes(own);
                suite.write_inner_content(|xml| {
                    cell.tests
                        .iter()
                        .try_for_each(|test| case(&cell.id, test, xml))
                })?;
            }
            Ok(())
        })?;
    writeln!(xml.get_mut())
}

/// XML has no way to write control characters, or these two.
fn text(text: &str) -> String {
    printable(text).replace(['\u{fffe}', '\u{ffff}'], "\u{fffd}")
}

fn case(cell: &str, test: &TestResult, xml: &mut Writer<&mut dyn Write>) -> io::Result<()> {
    let (name, class, time) = (
        text(&test.name),
        text(&format!("{cell}/{}", test.suite)),
        format!("{:.3}", test.seconds.max(0.0)),
    );
    let metrics = test
        .metrics
        .iter()
        .map(|(name, value)| (text(name), value.to_string()));
    let properties: Vec<_> = metrics
        .chain(test.reused.iter().map(|time| ("reused".into(), text(time))))
        .collect();
    let case = xml.create_element("testcase").with_attributes([
        ("name", &*name),
        ("classname", &class),
        ("time", &time),
    ]);
    case.write_inner_content(|xml| {
        if !properties.is_empty() {
            xml.create_element("properties")
                .write_inner_content(|xml| {
                    properties.iter().try_for_each(|(name, value)| {
                        xml.create_element("property")
                            .with_attributes([("name", &**name), ("value", value)])
                            .write_empty()
                            .map(drop)
                    })
                })?;
        }
        if let Some(kind) = element(test) {
            let rerun = test
                .rerun
                .as_ref()
                .map(|command| format!("\n\nRerun: {command}"));
            let (summary, outcome) = (text(test.summary()), test.outcome.to_string());
            let status = xml
                .create_element(kind)
                .with_attributes([("message", &*summary), ("type", &outcome)]);
            status.write_text_content(BytesText::new(&text(
                &(test.message.clone() + &rerun.unwrap_or_default()),
            )))?;
        }
        if !test.output.is_empty() {
            xml.create_element("system-out")
                .write_text_content(BytesText::new(&text(&test.output)))?;
        }
        Ok(())
    })
    .map(drop)
}
