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
CREATE TABLE public.txcoord_state_branches (
    store integer NOT NULL,
    transaction_id text NOT NULL,
    record bytea
);
CREATE TABLE public.txcoord_state_entries (
    store integer NOT NULL,
    key bytea NOT NULL,
    value bytea NOT NULL
);
CREATE TABLE public.txcoord_state_format (
    version integer NOT NULL
);
CREATE TABLE public.txcoord_state_stores (
    number integer NOT NULL,
    name bytea NOT NULL,
    store_id text NOT NULL,
    owner text DEFAULT ''::text NOT NULL,
    "position" bigint DEFAULT 0 NOT NULL,
    log_id text DEFAULT ''::text NOT NULL,
    log_epoch_id text DEFAULT ''::text NOT NULL,
    log_position bigint DEFAULT 0 NOT NULL
);
ALTER TABLE public.txcoord_state_stores ALTER COLUMN number ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME public.txcoord_state_stores_number_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
INSERT INTO public.txcoord_state_branches VALUES (1, '371c0dc99cc2c789-000000001f74-629d465929ff811707c2', '\x7b2273657175656e6365223a312c22777269746573223a7b226163636f756e74732f68656c64223a227b5c2262616c616e63655c223a3330307d227d7d');
INSERT INTO public.txcoord_state_entries VALUES (1, '\x70726f66696c65732f7a6fc3ab', '\x7b226e616d65223a225a6fc3ab20f09f9880222c22726174696f223a302e312c226c696d6974223a2231302e3530222c2273696e6365223a22323032302d30322d32395431323a33303a30305a222c2263617264223a2230303030303030302d303030302d303030302d303030302d303030303030303030303037222c2270686f746f223a224150383d222c2274616773223a5b226e6577225d2c22686973746f7279223a7b2232303230223a5b7b2262616c616e6365223a343631313638363031383432373338373930347d5d7d7d');
INSERT INTO public.txcoord_state_entries VALUES (1, '\x6e6f7465732f612f62', '\x5b226f6e65222c22225d');
INSERT INTO public.txcoord_state_entries VALUES (1, '\x6163636f756e74732f696461', '\x7b2262616c616e6365223a39307d');
INSERT INTO public.txcoord_state_entries VALUES (1, '\x6163636f756e74732f7869616f', '\x7b2262616c616e6365223a31307d');
INSERT INTO public.txcoord_state_entries VALUES (1, '\x6163636f756e74732f636f6d706c65746564', '\x7b2262616c616e6365223a337d');
INSERT INTO public.txcoord_state_entries VALUES (1, '\x6163636f756e74732f636f6d70656e7361746564', '\x7b2262616c616e6365223a307d');
INSERT INTO public.txcoord_state_entries VALUES (1, '\x6163636f756e74732f756e66696e6973686564', '\x7b2262616c616e6365223a317d');
INSERT INTO public.txcoord_state_format VALUES (1);
INSERT INTO public.txcoord_state_stores OVERRIDING SYSTEM VALUE VALUES (1, '\x62616e6b', 'd31cd151739c532c', 'bdea8f96137d6ccf/f7c6ca5b1b8a8c97', 19, '851309ae5c4cb671', '371c0dc99cc2c789', 13);
SELECT pg_catalog.setval('public.txcoord_state_stores_number_seq', 3, true);
ALTER TABLE ONLY public.txcoord_state_branches
    ADD CONSTRAINT txcoord_state_branches_pkey PRIMARY KEY (store, transaction_id);
ALTER TABLE ONLY public.txcoord_state_entries
    ADD CONSTRAINT txcoord_state_entries_pkey PRIMARY KEY (store, key);
ALTER TABLE ONLY public.txcoord_state_stores
    ADD CONSTRAINT txcoord_state_stores_name_key UNIQUE (name);
ALTER TABLE ONLY public.txcoord_state_stores
    ADD CONSTRAINT txcoord_state_stores_pkey PRIMARY KEY (number);
