//! Keeping other people's text as text in HTML and SVG.

use crate::report::units::plain;

/// One line, fit for an element's content or a quoted attribute.
pub(super) fn escape(text: &str) -> String {
    let entities = [('&', "&amp;"), ('<', "&lt;"), ('>', "&gt;"), ('"', "&quot;"), ('\'', "&#39;")];
    entities.iter().fold(plain(text), |text, (special, entity)| text.replace(*special, entity))
}
