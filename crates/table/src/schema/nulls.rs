//! Which cells of CSV a table takes for null.

const USUAL_NULLS: [&str; 8] = ["NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"];

/// The cells that a table takes for null, besides empty ones.
#[derive(Clone, Debug, Default)]
pub enum NullMarkers {
    /// The markers that programs write are null, but not in text, where `NA` may be Namibia.
    #[default]
    Usual,
    /// These are null in every column.
    Chosen(Vec<String>),
}

impl NullMarkers {
    pub fn is_null(&self, cell: &str, is_text: bool) -> bool {
        let cell = cell.trim();
        cell.is_empty()
            || match self {
                Self::Usual => !is_text && USUAL_NULLS.contains(&cell),
                Self::Chosen(markers) => markers.iter().any(|marker| marker == cell),
            }
    }
}
