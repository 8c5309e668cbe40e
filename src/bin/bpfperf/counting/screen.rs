//! The terminal, taken over for a live display.

use std::io::{self, Write};
use std::os::fd::AsFd;
use std::time::Instant;

use crossterm::style::{Attribute, Print, SetAttribute};
use crossterm::terminal::{self, Clear, ClearType, EnterAlternateScreen, LeaveAlternateScreen};
use crossterm::{cursor, execute, queue};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

/// What a terminal sends for Ctrl-C in raw mode.
pub const INTERRUPT: u8 = 3;

/// Dropping it gives the terminal back as it was.
pub struct Screen(());

impl Screen {
    pub fn enter() -> io::Result<Self> {
        terminal::enable_raw_mode()?;
        let screen = Self(());
        execute!(io::stdout(), EnterAlternateScreen, cursor::Hide).map(|()| screen)
    }

    /// Shows as much of `lines` as fits, with the one at `heading` in reverse.
    #[expect(clippy::unused_self, reason = "only the terminal's holder may draw")]
    pub fn draw(&self, lines: &[String], heading: usize) -> io::Result<()> {
        // A serial console has no size.
        let size = terminal::window_size().ok().filter(|size| size.rows > 0);
        let (width, height) = size.map_or((80, 24), |size| (size.columns.into(), size.rows));
        let mut frame = Vec::new();
        for (row, line) in (0..height).zip(lines) {
            let is_heading = usize::from(row) == heading;
            let style = SetAttribute(if is_heading {
                Attribute::Reverse
            } else {
                Attribute::Reset
            });
            queue!(
                frame,
                cursor::MoveTo(0, row),
                style,
                Print(format!("{line:width$.width$}"))
            )?;
        }
        queue!(frame, SetAttribute(Attribute::Reset))?;
        if lines.len() < height.into() {
            queue!(
                frame,
                cursor::MoveToNextLine(1),
                Clear(ClearType::FromCursorDown)
            )?;
        }
        io::stdout().write_all(&frame)?;
        io::stdout().flush()
    }

    /// Waits for a key, until `deadline` or until `wake` is readable.
    #[expect(clippy::unused_self, reason = "keys come singly only in raw mode")]
    pub fn key(&self, wake: impl AsFd, deadline: Instant) -> Option<u8> {
        let (input, mut key) = (io::stdin(), [INTERRUPT]);
        let mut waits =
            [input.as_fd(), wake.as_fd()].map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
        let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now())).ok();
        poll(&mut waits, left.as_ref()).ok()?;
        // A terminal that has gone gives nothing, which ends the display.
        (!waits[0].revents().is_empty()).then(|| {
            let _ = rustix::io::read(&input, &mut key);
            key[0]
        })
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = execute!(io::stdout(), cursor::Show, LeaveAlternateScreen);
        let _ = terminal::disable_raw_mode();
    }
}
