SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE public.items (
    sold integer
);
CREATE TABLE public.txcoord_applied (
    store_id text NOT NULL COLLATE pg_catalog."C",
    transaction_id text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE public.txcoord_stores (
    name text NOT NULL,
    version integer NOT NULL,
    seed text NOT NULL,
    store_position bigint DEFAULT 0 NOT NULL,
    flushes bigint DEFAULT 0 NOT NULL,
    log_id text DEFAULT ''::text NOT NULL,
    epoch_id text DEFAULT ''::text NOT NULL,
    log_position bigint DEFAULT 0 NOT NULL
);
INSERT INTO public.items VALUES (1);
INSERT INTO public.txcoord_stores VALUES ('postgresql', 1, 'afda6d074a8f12448e75229737d5b9d2', 1, 11, '851309ae5c4cb671', '371c0dc99cc2c789', 20);
ALTER TABLE ONLY public.txcoord_applied
    ADD CONSTRAINT txcoord_applied_pkey PRIMARY KEY (store_id, transaction_id);
ALTER TABLE ONLY public.txcoord_stores
    ADD CONSTRAINT txcoord_stores_pkey PRIMARY KEY (name);
