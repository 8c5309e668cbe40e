//! `-e` and `--filter`, of which each applies to the `-e` before it.

use clap::error::ErrorKind;
use clap::{Arg, ArgAction, ArgMatches, Command, Error};

/// Each `-e` with its filters.
pub struct EventFlags(pub Vec<(String, Vec<String>)>);

impl clap::Args for EventFlags {
    fn augment_args(command: Command) -> Command {
        let flag = |name: &'static str| Arg::new(name).long(name).action(ArgAction::Append);
        let events = "Events, such as `cycles:u,sched:sched_switch,cpu/event=0x3c/`, or a BPF filter's .c or .o file";
        let filter = "Keep only the firings of the last -e's tracepoints for which this holds, such as `fd == 1`";
        command
            .arg(flag("event").short('e').value_name("EVENTS").help(events))
            .arg(flag("filter").value_name("EXPRESSION").help(filter))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for EventFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, Error> {
        let values = |name| {
            let places = matches.indices_of(name).into_iter().flatten();
            places.zip(
                matches
                    .get_many::<String>(name)
                    .into_iter()
                    .flatten()
                    .cloned(),
            )
        };
        let mut lists: Vec<_> = values("event")
            .map(|(at, list)| (at, (list, Vec::new())))
            .collect();
        for (at, filter) in values("filter") {
            let last = lists.iter_mut().rfind(|list| list.0 < at);
            let misplaced = || {
                Error::raw(
                    ErrorKind::ArgumentConflict,
                    "--filter must follow the -e that it is for",
                )
            };
            last.ok_or_else(misplaced)?.1.1.push(filter);
        }
        Ok(Self(lists.into_iter().map(|list| list.1).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}
