from rwkv_jax.cli import main

main()
