//! Counts in messages for people.

/// A number with the words that agree with it, such as "1 key differs" or "2 keys differ".
pub fn counted<N: std::fmt::Display + PartialEq + From<u8>>(count: N, one: &str, many: &str) -> String {
    format!("{count} {}", if count == N::from(1) { one } else { many })
}
