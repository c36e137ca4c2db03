"""The verifier: hosts the target model and decides every token. Internal to Paceline."""
