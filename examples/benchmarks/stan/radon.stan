data {
  int N;
  array[N] int<lower=1> county;
  vector[N] uranium;
  vector[N] floor_;
  vector[N] y;
}
transformed data {
  matrix[N, 2] x = append_col(uranium, floor_);
}
parameters {
  real mu;
  vector[2] beta;
  real<lower=0> tau;
  real<lower=0> sigma;
  vector[85] eta;
}
model {
  vector[85] alpha = mu + tau * eta;
  mu ~ normal(0, 10);
  beta ~ normal(0, 10);
  tau ~ std_normal();
  sigma ~ std_normal();
  eta ~ std_normal();
  y ~ normal_id_glm(x, alpha[county], beta, sigma);
}
