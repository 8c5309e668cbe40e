//! The loader's commands and messages. They depend little on the kernel, so few cells run them.

mod command;
mod events;
#[expect(dead_code, reason = "each suite uses a part")]
mod fixture;
mod pin_safety;
mod refusal;
#[path = "../support/mod.rs"]
mod support;
mod verify;
#[expect(dead_code, reason = "each suite uses a part")]
mod workload;
