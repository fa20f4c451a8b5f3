#[allow(unsafe_code)]
mod heap;

fn main() -> std::process::ExitCode {
    lakeweir::main()
}
