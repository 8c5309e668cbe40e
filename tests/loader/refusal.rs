//! Mistakes in a section name are explained.

use bpfperf::Error;
use bpfperf::loader::Loaded;
use rstest::rstest;

use crate::fixture::{Flavour, assert_contains, message, object, probes};

#[rstest]
#[case::function("function", "no function do_epol_wait; did you mean do_epoll_wait")]
#[case::parameter(
    "parameter",
    "noop_llseek(file, offset, whence) has no parameter ofset; did you mean offset"
)]
#[case::member("member", "struct file has no member f_mod; did you mean f_mode")]
#[case::tracepoint("tracepoint", "did you mean sched:sched_switch")]
#[case::module("module", "the module absent is not loaded")]
fn names_the_cause(#[case] program: &str, #[case] cause: &str) {
    let mut mistakes = object("mistakes", Flavour::Debug);
    mistakes.select(&[program]).unwrap();
    let error = mistakes.load().and_then(Loaded::attach).unwrap_err();
    assert!(matches!(error, Error::Invalid { .. }), "{error:?}");
    assert_contains(&message(&error), cause);
    assert_eq!(probes(), "");
}

#[test]
fn a_lack_of_privilege_is_no_verdict() {
    let flip_flop = object("flip_flop", Flavour::Debug);
    rustix::thread::set_thread_uid(rustix::process::Uid::from_raw(65534)).unwrap();
    for error in [
        flip_flop.load().unwrap_err(),
        flip_flop.verify(false).unwrap_err(),
    ] {
        assert!(matches!(error, Error::Permission { .. }), "{error:?}");
    }
}
