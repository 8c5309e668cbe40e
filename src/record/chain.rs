//! From a sample's call chain to the functions on its stack.

use super::Site;
use super::file::{Extras, Frame, Mapping, Metadata, Mode, Sample};
use super::resolver::Resolver;
use super::symbols::ADDRESS_BITS;
use super::symbols::dwarf::Walk;

/// No copy of a stack holds more frames, so a longer walk goes in circles.
const MAX_STEPS: u64 = 8192;

/// One sample's stack. The lists keep their memory for the next.
#[derive(Default)]
pub(super) struct Chain {
    /// The sampled place, then its callers.
    pub(super) sites: Vec<Site>,
    /// How many stacks so far were deeper than their copies.
    pub(super) cut_short: u64,
    pub(super) skips_callers: bool,
    frames: Vec<Frame>,
    addresses: Vec<u64>,
}

impl Chain {
    pub(super) fn fill(
        &mut self,
        sample: &Sample<'_>,
        (extras, walk): (Extras<'_>, Option<Walk<'_>>),
        pid: u32,
        resolver: &mut Resolver,
        metadata: &Metadata,
    ) {
        let Self {
            sites,
            frames,
            addresses,
            ..
        } = self;
        sites.clear();
        // The callers of task 0 tell whether it is the idle task.
        if self.skips_callers && pid != 0 {
            sites.push(resolver.site(pid, sample.at, metadata));
            return;
        }
        let mut chain = sample.call_chain().peekable();
        let has_chain = chain.peek().is_some();
        // A chain starts with the sampled address, unless it leaves out the kernel's part.
        chain.next_if(|first| first.mode == sample.at.mode);
        frames.clear();
        frames.push(sample.at);
        // ppc64 puts 0 for an address that it doubts.
        frames
            .extend(chain.filter(|frame| {
                frame.address != 0 && (walk.is_none() || frame.mode != Mode::User)
            }));

        // Reading unwind tables is slow, and of no use without the caller's address or a chain that lists it.
        let can_mend = walk.is_none()
            && (extras.user_link.is_some()
                || extras.user_stack.is_some()
                || matches!(metadata.arch.as_deref(), Some("ppc64le" | "riscv64")));
        if let Some(mut walk) = walk {
            frames.extend(
                (sample.at.mode != Mode::User).then(|| Frame::new(walk.address, Mode::User)),
            );
            while walk.steps < MAX_STEPS
                && let Some(caller) = resolver.step(pid, &mut walk)
            {
                frames.push(Frame::new(caller, Mode::User));
            }
            self.cut_short += u64::from(walk.ran_out && extras.is_stack_longer);
        }
        for part in frames.chunk_by(|a, b| a.mode == b.mode) {
            let at = part[0];
            addresses.clear();
            addresses.extend(part.iter().map(|frame| frame.address));
            match at.mode {
                Mode::User if has_chain && can_mend => mend_user(addresses, extras, pid, resolver),
                Mode::Kernel if has_chain => mend_kernel(addresses, extras, resolver, metadata),
                _ => {}
            }
            // The first address in each mode is where the CPU was. The others are return addresses.
            sites.push(resolver.site(pid, at, metadata));
            sites.extend(addresses[1..].iter().map(|&address| {
                let site = resolver.site(pid, call_site(address, at.mode), metadata);
                Site {
                    address,
                    offset: site.offset.wrapping_add(1),
                    ..site
                }
            }));
        }
    }
}

fn mend_user(chain: &mut Vec<u64>, extras: Extras<'_>, pid: u32, resolver: &mut Resolver) {
    if let Some(kept) = resolver.return_address(pid, chain[0]) {
        kept.mend(chain, extras.user_link, |offset| {
            let mut stack = extras.user_stack?;
            stack.take(offset).and_then(|_| stack.u64())
        });
    }
}

/// These kernels have no unwind tables. A function that has made a call finds its own address in the
/// link register, so any other function there is its caller.
fn mend_kernel(
    chain: &mut Vec<u64>,
    extras: Extras<'_>,
    resolver: &mut Resolver,
    metadata: &Metadata,
) {
    let at = Frame::new(chain[0], Mode::Kernel);
    let mut is_elsewhere = |link| {
        let mut function = |frame| {
            let site = resolver.site(Mapping::KERNEL_PID, frame, metadata);
            resolver.places[site.place]
                .location
                .as_ref()?
                .symbol
                .clone()
        };
        Some(function(at)? != function(call_site(link, at.mode))?)
    };
    let link = match metadata.arch.as_deref() {
        Some("aarch64") => extras.sampled_link.map(|link| link | !ADDRESS_BITS),
        // The chain has it already.
        Some("ppc64le") => {
            if chain.len() > 1 && is_elsewhere(chain[1]) == Some(false) {
                chain.remove(1);
            }
            None
        }
        _ => extras.sampled_link,
    };
    if let Some(link) = link
        && chain.get(1) != Some(&link)
        && is_elsewhere(link) == Some(true)
    {
        chain.insert(1, link);
    }
}

/// A return address lies just past the end of a function that ends in a call.
fn call_site(returns_to: u64, mode: Mode) -> Frame {
    Frame::new(returns_to.saturating_sub(1), mode)
}
