mod simulation;
mod stream;
mod transcript;
