//! Aligned tables that are also Markdown.

/// Leaves out columns that are empty in every row. Without rows, it is empty itself.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<_> = rows.into_iter().collect();
    if rows.is_empty() {
        return String::new();
    }
    let width = |column: usize| {
        let widest = rows.iter().map(|row| row[column].chars().count()).max().filter(|&widest| widest > 0)?;
        Some((column, widest.max(header[column].chars().count())))
    };
    let columns: Vec<_> = (0..N).filter_map(width).collect();
    let line = |cells: [&str; N]| {
        columns.iter().map(|&(column, width)| format!("| {:width$} ", cells[column])).collect::<String>() + "|\n"
    };
    let rule: String = columns.iter().map(|&(_, width)| format!("|{}", "-".repeat(width + 2))).collect();
    let body: String = rows.iter().map(|row| line(row.each_ref().map(String::as_str))).collect();
    format!("\n{}{rule}|\n{body}", line(header))
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_align_and_empty_ones_go() {
        let rows = [["one", "", "1"], ["three", "", ""]].map(|row| row.map(String::from));
        let expected = "\n| a     | count |\n|-------|-------|\n| one   | 1     |\n| three |       |\n";
        assert_eq!(super::table(["a", "b", "count"], rows), expected);
    }
}
