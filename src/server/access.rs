//! A command's access to its keys, as a type parameter.

/// Also determines the command's `write` or `readonly` flag, which the server enforces.
pub trait Access {
    const WRITES: bool;
}

pub enum Read {}
pub enum Write {}

impl Access for Read {
    const WRITES: bool = false;
}

impl Access for Write {
    const WRITES: bool = true;
}
