fn main() {
    std::process::exit(program::pages());
}
