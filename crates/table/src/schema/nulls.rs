//! Decides which CSV cells a table reads as null.

/// The markers that common programs write for a missing value.
const USUAL_NULLS: [&str; 8] = ["NA", "N/A", "n/a", "#N/A", "NULL", "null", "None", "\\N"];

/// The cells that a table reads as null. An empty cell is always null.
#[derive(Clone, Debug, Default)]
pub enum NullMarkers {
    /// The markers that common programs write are null, but not in a text column, where `NA` may be Namibia.
    #[default]
    Usual,
    /// The user chose these markers, and they are null in every column.
    Chosen(Vec<String>),
}

impl NullMarkers {
    /// Returns true if `cell` is null in a column of any type but `TEXT`.
    pub(crate) fn is_null(&self, cell: &str) -> bool {
        let cell = cell.trim();
        match self {
            Self::Usual => cell.is_empty() || USUAL_NULLS.contains(&cell),
            Self::Chosen(markers) => cell.is_empty() || markers.iter().any(|marker| marker == cell),
        }
    }

    /// Returns true if `cell` is null in a `TEXT` column.
    pub(crate) fn is_null_in_text(&self, cell: &str) -> bool {
        match self {
            Self::Usual => cell.trim().is_empty(),
            Self::Chosen(_) => self.is_null(cell),
        }
    }
}
